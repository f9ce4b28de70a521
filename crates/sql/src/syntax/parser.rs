//! The parser's state and its limits, and the names and lists that all parts of the grammar share.

use super::{Expr, ExprKind, Name, Path, RowLocks, Span};
use crate::{Code, Error, Kind, Reader, Result, Token, excerpt, postgres_tokens, quote_name};

/// The height of a tree. SQLite allows 1,000 for an expression, and does not count brackets.
pub const DEEPEST: usize = 2500;
/// A query's stack frames are about this many times an expression's.
pub const QUERY_DEPTH: usize = 3;
/// SQLite itself holds no more nodes than this, even on the largest stack.
const MOST_EXPRESSIONS: usize = 1 << 20;
/// SQLite's limit.
const MOST_PARAMETERS: usize = 32766;
/// Nested brackets can each need a look to their end. This many bytes may be read ahead, and 8 times the text.
const LOOK_AHEAD: usize = 1 << 20;

#[derive(Clone)]
pub struct Parser<'a> {
    reader: Reader<'a>,
    depth: usize,
    /// The height that the tree has reached within the expression that is being read.
    height: usize,
    expressions: usize,
    bytes_read_ahead: usize,
    parameter_count: usize,
    named_parameters: foldhash::HashMap<&'a str, usize>,
    respellings: Vec<(Span, String)>,
    row_locks: Option<RowLocks>,
}

impl<'a> Parser<'a> {
    /// Reads `sql` from byte `start`.
    pub fn new(sql: &'a str, start: usize) -> Self {
        Self {
            reader: Reader::over(postgres_tokens(sql).starting_at(start)),
            depth: 0,
            height: 0,
            expressions: 0,
            bytes_read_ahead: 0,
            parameter_count: 0,
            named_parameters: Default::default(),
            respellings: Vec::new(),
            row_locks: None,
        }
    }

    pub fn parameter_count(&self) -> usize {
        self.parameter_count
    }

    pub fn row_locks(&self) -> Option<RowLocks> {
        self.row_locks
    }

    pub(super) fn lock_rows(&mut self, locks: RowLocks) {
        self.row_locks = Some(locks);
    }

    /// Takes the replacements that need no names or types, such as that of a keyword which SQLite lacks.
    pub fn take_respellings(&mut self) -> Vec<(Span, String)> {
        std::mem::take(&mut self.respellings)
    }

    pub(super) fn respell(&mut self, span: Span, sql: impl Into<String>) {
        self.respellings.push((span, sql.into()));
    }

    /// A copy that can read the same text again later.
    pub(super) fn bookmark(&mut self) -> Self {
        let respellings = self.take_respellings();
        let copy = self.clone();
        self.respellings = respellings;
        copy
    }

    /// Reads something and keeps no tree for it, so that it does not count towards the limit on size.
    pub fn discard<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (expressions, respellings) = (self.expressions, self.respellings.len());
        let outcome = read(self);
        self.expressions = expressions;
        self.respellings.truncate(respellings);
        outcome
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.reader.upcoming()
    }

    /// The tokens from the upcoming one on, for looking further ahead.
    pub(super) fn ahead(&self) -> Reader<'a> {
        self.reader.clone()
    }

    /// Counts the text that `ahead` has read towards the limit on looking ahead.
    pub(super) fn count_look_ahead(&mut self, ahead: &Reader<'_>) -> Result<()> {
        self.bytes_read_ahead += ahead.position() - self.reader.position();
        match self.bytes_read_ahead > LOOK_AHEAD + 8 * self.reader.sql().len() {
            true => Err(too_complex()),
            false => Ok(()),
        }
    }

    pub(super) fn second(&self) -> Option<Token<'a>> {
        self.ahead().nth(1)
    }

    pub(super) fn second_is(&self, any_of: &[&str]) -> bool {
        self.second().is_some_and(|token| token.is_any(any_of))
    }

    pub fn sees(&self, word: &str) -> bool {
        self.peek().is_some_and(|token| token.is(word))
    }

    pub(super) fn sees_any(&self, words: &[&str]) -> bool {
        self.peek().is_some_and(|token| token.is_any(words))
    }

    pub(super) fn advance(&mut self) -> Result<Token<'a>> {
        self.reader.next().ok_or_else(|| self.unexpected())
    }

    pub fn eat(&mut self, word: &str) -> bool {
        self.sees(word) && self.reader.next().is_some()
    }

    pub(super) fn eat_any(&mut self, words: &[&str]) -> bool {
        self.sees_any(words) && self.reader.next().is_some()
    }

    /// Takes all of `words` or none.
    pub(super) fn eat_all(&mut self, words: &[&str]) -> bool {
        let mut ahead = self
            .sees(words[0])
            .then(|| self.ahead())
            .into_iter()
            .flatten();
        let found = words
            .iter()
            .all(|word| ahead.next().is_some_and(|token| token.is(word)));
        found && self.reader.nth(words.len() - 1).is_some()
    }

    /// Takes words that mean nothing here and that SQLite does not know.
    pub(super) fn drop_all(&mut self, words: &[&str]) -> bool {
        let start = self.offset();
        let found = self.eat_all(words);
        if found {
            self.respell(self.since(start), "");
        }
        found
    }

    pub(super) fn expect(&mut self, word: &str) -> Result<()> {
        match self.eat(word) {
            true => Ok(()),
            false => Err(self.unexpected()),
        }
    }

    pub fn expect_end(&mut self) -> Result<()> {
        while self.eat(";") {}
        self.peek().map_or(Ok(()), |_| Err(self.unexpected()))
    }

    #[cold]
    pub fn unexpected(&self) -> Error {
        let message = match self.peek() {
            Some(token) => format!("syntax error at or near {}", excerpt(token.text.as_bytes())),
            None => "syntax error at end of input".to_owned(),
        };
        Error::new(Code::Syntax, message).at(self.offset())
    }

    #[cold]
    pub(super) fn unsupported(&self, what: &str, hint: &str) -> Error {
        Error::unsupported(format!("{what} is not supported"))
            .with_hint(hint)
            .at(self.offset())
    }

    /// Whether `keyword` comes straight after `EXISTS (`.
    pub(super) fn is_in_exists(&self, keyword: Token<'_>) -> bool {
        let before = self.reader.sql()[..keyword.start]
            .trim_end()
            .strip_suffix('(');
        let word = before.and_then(|before| before.trim_end().as_bytes().last_chunk::<6>());
        word.is_some_and(|word| word.eq_ignore_ascii_case(b"EXISTS"))
    }

    /// Where the upcoming token starts.
    pub fn offset(&self) -> usize {
        self.reader.offset()
    }

    /// The span from `start` to the end of the last token taken.
    pub fn since(&self, start: usize) -> Span {
        Span {
            start,
            end: self.reader.position(),
        }
    }

    /// Every recursion goes through here.
    pub(super) fn descend<T>(
        &mut self,
        depth: usize,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.depth += depth;
        let outer = std::mem::replace(&mut self.height, self.depth);
        let outcome = self.check_limits().and_then(|()| read(self));
        self.depth -= depth;
        self.height = self.height.max(outer);
        outcome
    }

    /// Makes an expression that holds the one before it, which adds to the height without any recursion.
    pub(super) fn enclose(&mut self, start: usize, kind: ExprKind<'a>) -> Result<Expr<'a>> {
        self.height += 1;
        self.node(start, kind)
    }

    pub(super) fn node(&mut self, start: usize, kind: ExprKind<'a>) -> Result<Expr<'a>> {
        self.expressions += 1;
        self.check_limits()?;
        Ok(Expr {
            span: self.since(start),
            kind,
        })
    }

    fn check_limits(&self) -> Result<()> {
        match self.height > DEEPEST || self.expressions > MOST_EXPRESSIONS {
            true => Err(too_complex()),
            false => Ok(()),
        }
    }

    /// Numbers a parameter as SQLite does, except that `$2` is the second wherever it first appears.
    pub(super) fn number_parameter(&mut self, token: Token<'a>) -> Result<usize> {
        let (sign, rest) = token.text.split_at(1);
        let next = self.parameter_count + 1;
        let number = match (sign, rest) {
            ("?", "") => next,
            ("?" | "$", _) if rest.bytes().all(|byte| byte.is_ascii_digit()) => {
                rest.parse().unwrap_or(0)
            }
            _ => *self.named_parameters.entry(token.text).or_insert(next),
        };
        if !(1..=MOST_PARAMETERS).contains(&number) {
            let message = format!("parameters are numbered from 1 to {MOST_PARAMETERS}");
            return Err(Error::new(Code::TooBig, message).at(token.start));
        }
        self.parameter_count = self.parameter_count.max(number);
        Ok(number)
    }

    /// Reads one or more items with commas between them.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub(super) fn bracketed<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect("(")?;
        let inner = read(self)?;
        self.expect(")").map(|()| inner)
    }

    /// Reads a clause, if the words that start it come next.
    pub(super) fn clause<T>(
        &mut self,
        words: &[&str],
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.eat_all(words).then(|| read(self)).transpose()
    }

    /// Reads a name. SQLite takes a string for one too.
    pub fn name(&mut self) -> Result<Name<'a>> {
        match self.peek() {
            Some(token) if is_name(token) => self.advance().map(Name),
            _ => Err(self.unexpected()),
        }
    }

    /// Reads a name after `AS` or a dot, where PostgreSQL allows any keyword.
    pub(super) fn label(&mut self) -> Result<Name<'a>> {
        match self.peek().filter(Token::is_reserved) {
            Some(word) => {
                self.respell(word.into(), quote_name(&word.text.to_ascii_lowercase()));
                self.advance().map(Name)
            }
            None => self.name(),
        }
    }

    /// Reads a list of names in brackets, if one comes next.
    pub fn names(&mut self) -> Result<Vec<Name<'a>>> {
        match self.sees("(") {
            true => self.bracketed(|parser| parser.list(Self::name)),
            false => Ok(Vec::new()),
        }
    }

    pub fn path(&mut self) -> Result<Path<'a>> {
        let start = self.offset();
        let (mut schema, mut name) = (None, self.name()?);
        if self.eat(".") {
            schema = Some(std::mem::replace(&mut name, self.label()?));
        }
        Ok(Path {
            span: self.since(start),
            schema,
            name,
        })
    }

    pub(super) fn alias(&mut self) -> Result<Option<Name<'a>>> {
        if self.eat("AS") {
            return self.label().map(Some);
        }
        match self.peek() {
            Some(token) if is_name(token) && !self.starts_clause(token) => self.name().map(Some),
            _ => Ok(None),
        }
    }

    /// Whether the upcoming `word`, which could be an alias, is the start of a clause.
    pub(super) fn starts_clause(&self, word: Token<'_>) -> bool {
        if word.is("OFFSET") {
            let starts_count = |next: Token<'_>| {
                matches!(next.kind, Kind::Number | Kind::Parameter | Kind::String) || next.is("(")
            };
            return self.second().is_some_and(starts_count);
        }
        word.is_any(&JOIN_WORDS)
            || word.is("INDEXED")
            || word.is("FETCH") && self.second_is(&["FIRST", "NEXT"])
            || word.is("FOR") && self.second_is(&["UPDATE", "SHARE", "NO", "KEY"])
            || word.is("WITH") && self.second_is(&["NO", "DATA", "CHECK"])
            || word.is("WINDOW") && self.ahead().nth(2).is_some_and(|third| third.is("AS"))
    }
}

#[cold]
pub fn too_complex() -> Error {
    Error::new(Code::TooBig, "the statement is too complex")
}

pub(super) const JOIN_WORDS: [&str; 7] = [
    "LEFT", "INNER", "CROSS", "RIGHT", "FULL", "OUTER", "NATURAL",
];

pub(super) fn is_name(token: Token<'_>) -> bool {
    match token.kind {
        Kind::Word => !token.is_reserved(),
        Kind::String => !token.is_postgres_string(),
        kind => kind == Kind::QuotedName,
    }
}
