"""Checks the relative links of every Markdown file: the file exists, the heading exists, and linked code is still there.

A link such as [`Route::run`](../crates/node/src/routing/route.rs) must lead to a file that defines `run`.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def problem(page, text, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return "no such file"
    if anchor and anchor not in anchors(target):
        return "no such heading"
    item = re.fullmatch(r"`(?:\w+::)*(\w+)`", text)
    if (
        item
        and target.suffix == ".rs"
        and not re.search(rf"\b(fn|struct|enum|trait) {item[1]}\b", target.read_text())
    ):
        return f"it does not define {item[1]}"
    return None


def main():
    names = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).splitlines()
    problems = [
        f"{name}: {link}: {found}"
        for name in names
        for text, link in re.findall(r"\[([^\]]*)\]\((?!\w+:)([^)]+)\)", prose(ROOT / name))
        if (found := problem(ROOT / name, text, link))
    ]
    sys.exit("\n".join(problems) or None)


main()
