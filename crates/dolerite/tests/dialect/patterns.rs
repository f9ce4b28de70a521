//! Patterns in stored definitions. The cases that are only SQL are in `server/slt/postgres_text.slt`.

use fastrand::Rng;

use crate::common::{Server, rows, try_rows};

fn some_pattern(random: &mut Rng) -> String {
    const ATOMS: [&str; 14] = [
        "a", "b", "é", ".", "[ab]", "[^a]", "[]a]", "[-^]", "[^]-]", r"\*", r"\[", r"\d", "[+-a]",
        "(a|b-)",
    ];
    const COUNTS: [&str; 9] = ["", "", "", "", "*", "+", "?", "{2}", "{1,3}"];
    let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();
    let pieces = [(); 3].map(|()| [pick(&ATOMS), pick(&COUNTS)].concat());
    [
        pick(&["^", "^", ""]),
        &pieces.concat(),
        pick(&["$", "$", ""]),
    ]
    .concat()
}

#[test]
fn a_stored_pattern_matches_what_the_same_one_does_in_a_query() {
    let (server, mut random) = (Server::start(), dolerite_seeds::seeded());
    let mut client = server.connect();
    let letters = Vec::from_iter("aaabbAéÉ]-^*[1".chars());
    let texts = (0..500).map(|count| {
        let text = String::from_iter((0..count % 6).map(|_| random.choice(&letters).unwrap()));
        format!("('{text}')")
    });
    let texts = Vec::from_iter(texts).join(", ");
    rows(
        &mut client,
        &format!("CREATE TABLE t (x text); INSERT INTO t VALUES {texts}"),
    );
    let mut stored = 0;
    for _ in 0..200 {
        let operator = random.choice(["~", "~*", "!~"]).unwrap();
        let test = format!("x {operator} '{}'", some_pattern(&mut random));
        let view = format!("DROP VIEW IF EXISTS v; CREATE VIEW v AS SELECT x FROM t WHERE {test}");
        match try_rows(&mut client, &view) {
            Ok(_) => stored += 1,
            Err(error) if error.code().unwrap().code() == "0A000" => continue,
            Err(error) => panic!("{test}: {error:?}"),
        }
        let direct = rows(&mut client, &format!("SELECT x FROM t WHERE {test}"));
        assert_eq!(rows(&mut client, "SELECT x FROM v"), direct, "{test}");
    }
    assert!(stored > 50, "only {stored} patterns could be stored");
}
