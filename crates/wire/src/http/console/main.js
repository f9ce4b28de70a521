// Logging in, the frame around the pages, and moving between them.
//
// A page is a function that fills `view`. It is given the user's `profile`, the `history` of the metrics,
// the `parameters` of its address, and a `signal` that aborts when the user leaves it.

import * as api from "./api.js";
import { every, fill, h, link, problem, svg } from "./dom.js";
import { History } from "./history.js";
import cluster from "./pages/cluster.js";
import databases from "./pages/databases.js";
import jobs from "./pages/jobs.js";
import overview from "./pages/overview.js";
import query from "./pages/query.js";
import sessions from "./pages/sessions.js";

const READING_MILLISECONDS = 1000;
const PAGES = new Map([
  ["overview", { title: "Overview", show: overview, icon: "M2 10h3l3-6 4 12 3-6h3" }],
  ["cluster", { title: "Cluster", show: cluster, icon: "M7 2h6v5H7zM2 13h6v5H2zM12 13h6v5h-6zM10 7v3M5 13v-3h10v3" }],
  ["databases", { title: "Databases", show: databases, icon: "M3 5c0-4 14-4 14 0s-14 4-14 0v10c0 4 14 4 14 0V5M3 10c0 4 14 4 14 0" }],
  ["sql", { title: "SQL", show: query, icon: "M3 5l5 5-5 5M10 15h7" }],
  ["jobs", { title: "Jobs", show: jobs, icon: "M2 5l2 2 3-4M2 14l2 2 3-4M11 5h7M11 14h7" }],
  ["sessions", { title: "Sessions", show: sessions, icon: "M10 2a3.5 3.5 0 100 7 3.5 3.5 0 000-7M3 18c0-8 14-8 14 0" }],
]);

const brand = () => h("div.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), "Dolerite");

function showLogin(message) {
  const user = h("input", { name: "username", autocomplete: "username", value: "admin" });
  const secret = h("input", { type: "password", autocomplete: "current-password", required: true });
  const outcome = h("div", {}, message && problem(message));
  async function onsubmit(event) {
    event.preventDefault();
    api.useLogin(user.value, secret.value);
    try {
      showConsole(await api.profile());
    } catch (error) {
      const isWrong = error.code === "UNAUTHORIZED";
      fill(outcome, problem(isWrong ? "The user, password or token is wrong." : error.message));
    }
  }
  const fields = [h("label", {}, "User", user), h("label", {}, "Password", secret)];
  const hint = h("p.hint", {}, "To use a token, leave the user empty and give it as the password.");
  const button = h("button.primary", {}, "Log in");
  fill(document.body, h("form.card.login", { onsubmit }, brand(), fields, outcome, button, hint));
  secret.focus();
}

function sidebar(profile, links, node) {
  const role = profile.is_superuser ? "Superuser" : "User";
  // Loading the page again forgets the login, and all that was fetched with it.
  const account = profile.requires_login && [
    h("div.fact", {}, profile.user, h("small", {}, role)),
    h("button", { onclick: () => location.reload() }, "Log out"),
  ];
  return h("aside", {}, brand(), h("nav", {}, links), h("footer", {}, node, account));
}

function watchMetrics(history, { node, trouble }, signal) {
  every(READING_MILLISECONDS, signal, async () => {
    try {
      history.add(await api.metrics());
      const [about] = history.latest.all("info");
      fill(node, `Node ${about.node}`, h("small", {}, `Version ${about.version}`));
      fill(trouble);
    } catch (error) {
      history.interrupt();
      if (!trouble.firstChild) fill(trouble, problem(`${error.message} What is shown may be old.`));
    }
  });
}

function showConsole(profile) {
  const [history, loggedIn] = [new History(), new AbortController()];
  const { signal } = loggedIn;
  const links = Array.from(PAGES, ([name, { title, icon }]) => {
    const picture = svg("svg", { viewBox: "0 0 20 20" }, svg("path", { d: icon }));
    return h("a", { href: link(name) }, picture, title);
  });
  const [node, trouble, place] = [h("div.fact"), h("div"), h("div")];
  fill(document.body, sidebar(profile, links, node), h("main", {}, trouble, place));

  let visit = new AbortController();
  async function navigate() {
    visit.abort();
    const own = (visit = new AbortController());
    const [asked, parameters] = location.hash.slice(1).split(/\?(.*)/s);
    const name = PAGES.has(asked) ? asked : "overview";
    const page = PAGES.get(name);
    // Until the new page is there, the old one would act on what the user has already left.
    place.inert = true;
    // Databases and grants may have changed. If there is no answer, the page will say so.
    profile = await api.profile().catch(() => profile);
    if (own.signal.aborted) return;
    document.title = `${page.title} · Dolerite`;
    links.forEach((one) => one.setAttribute("aria-current", one.hash === link(name) && "page"));
    const view = h(`div.page.${name}`);
    fill(place, view);
    place.inert = false;
    page.show(view, { profile, history, parameters: new URLSearchParams(parameters), signal: own.signal });
  }
  function leave() {
    [visit, loggedIn].forEach((controller) => controller.abort());
    showLogin("The server needs you to log in again.");
  }
  api.logins.addEventListener("refused", leave, { signal });
  addEventListener("hashchange", navigate, { signal });
  watchMetrics(history, { node, trouble }, signal);
  navigate();
}

api.profile().then(showConsole, (error) => showLogin(error.code !== "UNAUTHORIZED" && error.message));
