//! Types expressions, and notes what each one says about the parameters in it.

use sqlite3_parser::ast::{
    self, Expr, FrameBound, FunctionCallOrder, FunctionTail, Literal, Operator, Over, SortedColumn,
    UnaryOperator, Window,
};

use super::PgType;
use super::evidence::{Strength, Type, Typed, is_float, is_integer};
use super::scope::Scope;
use super::tree::folded;
use super::walk::{Walk, cost};

impl Walk<'_> {
    pub fn expression(&mut self, expression: &Expr<'_>, scope: &Scope<'_>) -> Option<Typed> {
        let value = self.descend(1, |walk| walk.node(expression, scope))?;
        self.spend(value.parameters.len())?;
        Some(value)
    }

    pub fn expressions(&mut self, list: &[Expr<'_>], scope: &Scope<'_>) -> Option<Vec<Typed>> {
        list.iter()
            .map(|item| self.expression(item, scope))
            .collect()
    }

    fn node(&mut self, expression: &Expr<'_>, scope: &Scope<'_>) -> Option<Typed> {
        match expression {
            Expr::Literal(literal) => Some(literal_type(literal)),
            Expr::Variable(number) => Some(Typed::parameter(number.parse().ok()?)),
            Expr::Id(ast::Id(name)) | Expr::Name(ast::Name(name)) => self.column(None, name, scope),
            Expr::Qualified(table, name) | Expr::DoublyQualified(_, table, name) => {
                self.column(Some(table.0), name.0, scope)
            }
            Expr::Collate(inner, _) => self.expression(inner, scope),
            Expr::Parenthesized(_) | Expr::Subquery(_) => self.row(expression, scope)?.pop(),
            Expr::Unary(operator, operand) => self.unary(*operator, operand, scope),
            Expr::Binary(left, operator, right) => self.binary(left, *operator, right, scope),
            Expr::Cast { expr, type_name } => {
                self.cast(expr, type_name.as_ref().map_or("", |name| name.name), scope)
            }
            Expr::Case {
                base,
                when_then_pairs,
                else_expr,
            } => self.case(*base, when_then_pairs, *else_expr, scope),
            Expr::FunctionCall {
                name,
                args,
                order_by,
                filter_over,
                ..
            } => {
                if let Some(FunctionCallOrder::SortList(order)) = order_by {
                    self.order(Some(order), scope)?;
                }
                self.function_tail(filter_over.as_ref(), scope)?;
                let arguments = self.expressions(args.unwrap_or_default(), scope)?;
                Some(self.call(name.0, arguments))
            }
            Expr::FunctionCallStar { name, filter_over } => {
                self.function_tail(filter_over.as_ref(), scope)?;
                Some(self.call(name.0, Vec::new()))
            }
            _ => self
                .predicate(expression, scope)
                .map(|()| PgType::Int8.into()),
        }
    }

    fn predicate(&mut self, predicate: &Expr<'_>, scope: &Scope<'_>) -> Option<()> {
        match predicate {
            Expr::Between {
                lhs, start, end, ..
            } => self.compare_each(lhs, [*start, *end], scope),
            Expr::InList { lhs, rhs, .. } => self.compare_each(lhs, rhs.unwrap_or_default(), scope),
            Expr::InSelect { lhs, rhs, .. } => {
                let (left, right) = (self.row(lhs, scope)?, self.select_values(rhs, scope)?);
                self.compare(&left, &right)
            }
            Expr::InTable { lhs, rhs, args, .. } => {
                self.expressions(args.unwrap_or_default(), scope)?;
                let (left, fields) = (self.row(lhs, scope)?, self.relation(rhs)?);
                let right: Vec<_> = fields
                    .iter()
                    .take(left.len())
                    .map(|field| field.value.clone())
                    .collect();
                self.compare(&left, &right)
            }
            Expr::Like {
                lhs, rhs, escape, ..
            } => [Some(*lhs), Some(*rhs), *escape]
                .into_iter()
                .flatten()
                .try_for_each(|operand| self.operand(operand, PgType::Text, scope).map(drop)),
            Expr::IsNull(operand) | Expr::NotNull(operand) => {
                self.expression(operand, scope).map(drop)
            }
            Expr::Exists(select) => self.select_values(select, scope).map(drop),
            _ => None,
        }
    }

    /// The values of a row such as `(a, b)`. Any other expression is a row of one.
    pub fn row(&mut self, expression: &Expr<'_>, scope: &Scope<'_>) -> Option<Vec<Typed>> {
        match expression {
            Expr::Parenthesized(items) if items.len() == 1 => {
                self.descend(1, |walk| walk.row(&items[0], scope))
            }
            Expr::Parenthesized(items) => self.expressions(items, scope),
            Expr::Subquery(select) => self.select_values(select, scope),
            _ => Some(vec![self.expression(expression, scope)?]),
        }
    }

    pub fn column(&mut self, table: Option<&str>, name: &str, scope: &Scope<'_>) -> Option<Typed> {
        self.spend(scope.width() / cost::NAMES_PER_STEP)?;
        let found = scope.column(table.map(folded).as_deref(), &folded(name));
        let is_truth = name.eq_ignore_ascii_case("true") || name.eq_ignore_ascii_case("false");
        Some(found.unwrap_or_else(|| Type::from(is_truth.then_some(PgType::Bool)).into()))
    }

    /// An expression in a place that calls for a `wanted`.
    pub fn operand(
        &mut self,
        operand: &Expr<'_>,
        wanted: PgType,
        scope: &Scope<'_>,
    ) -> Option<Typed> {
        let value = self.expression(operand, scope)?;
        self.evidence.note(&value, wanted, Strength::Use);
        Some(value)
    }

    /// The text `true` is false to SQLite, so a parameter tested for truth must be converted.
    pub fn condition(&mut self, condition: Option<&Expr<'_>>, scope: &Scope<'_>) -> Option<()> {
        if let Some(condition) = condition {
            let value = self.expression(condition, scope)?;
            self.evidence.note(&value, PgType::Bool, Strength::Hint);
        }
        Some(())
    }

    /// An expression whose value is one of `choices`.
    pub fn choice(&mut self, choices: impl IntoIterator<Item = Typed>) -> Typed {
        let value = Typed::any_of(choices);
        self.evidence.note_like(&value, &value, Strength::Hint);
        value
    }

    fn compare(&mut self, left: &[Typed], right: &[Typed]) -> Option<()> {
        for (left, right) in left.iter().zip(right) {
            self.spend(1 + left.parameters.len() + right.parameters.len())?;
            self.evidence.note_like(left, right, Strength::Use);
            self.evidence.note_like(right, left, Strength::Use);
        }
        Some(())
    }

    fn compare_each<'e, 't: 'e>(
        &mut self,
        left: &Expr<'_>,
        others: impl IntoIterator<Item = &'e Expr<'t>>,
        scope: &Scope<'_>,
    ) -> Option<()> {
        let left = self.row(left, scope)?;
        for other in others {
            let right = self.row(other, scope)?;
            self.compare(&left, &right)?;
        }
        Some(())
    }

    fn unary(
        &mut self,
        operator: UnaryOperator,
        operand: &Expr<'_>,
        scope: &Scope<'_>,
    ) -> Option<Typed> {
        Some(match (operator, operand) {
            (UnaryOperator::Positive, _) => self.expression(operand, scope)?,
            (UnaryOperator::Negative, Expr::Literal(Literal::Numeric(digits))) => {
                number_type(&format!("-{digits}"))
            }
            (UnaryOperator::Negative, _) => {
                arithmetic(&[self.operand(operand, PgType::Numeric, scope)?]).into()
            }
            (UnaryOperator::BitwiseNot, _) => {
                self.operand(operand, PgType::Int8, scope)?;
                PgType::Int8.into()
            }
            (UnaryOperator::Not, _) => {
                self.condition(Some(operand), scope)?;
                PgType::Int8.into()
            }
        })
    }

    fn binary(
        &mut self,
        left: &Expr<'_>,
        operator: Operator,
        right: &Expr<'_>,
        scope: &Scope<'_>,
    ) -> Option<Typed> {
        use Operator::*;
        let mut both = |wanted| {
            Some([
                self.operand(left, wanted, scope)?,
                self.operand(right, wanted, scope)?,
            ])
        };
        let result = match operator {
            // Not int8, even beside an integer: drivers would cut 1.5 down to 1 without a word.
            Add | Subtract | Multiply | Divide | Modulus => arithmetic(&both(PgType::Numeric)?),
            BitwiseAnd | BitwiseOr | LeftShift | RightShift => {
                both(PgType::Int8).map(|_| PgType::Int8)?
            }
            Concat => both(PgType::Text).map(|_| PgType::Text)?,
            And | Or => {
                self.condition(Some(left), scope)?;
                self.condition(Some(right), scope)?;
                PgType::Int8
            }
            Equals | NotEquals | Is | IsNot | Less | LessEquals | Greater | GreaterEquals => {
                self.compare_each(left, [right], scope)?;
                PgType::Int8
            }
            ArrowRight | ArrowRightShift => {
                self.expression(left, scope)?;
                self.expression(right, scope)?;
                return Some(Type::from((operator == ArrowRight).then_some(PgType::Text)).into());
            }
        };
        Some(result.into())
    }

    fn case(
        &mut self,
        base: Option<&Expr<'_>>,
        branches: &[(Expr<'_>, Expr<'_>)],
        otherwise: Option<&Expr<'_>>,
        scope: &Scope<'_>,
    ) -> Option<Typed> {
        let mut tests = branches.iter().map(|(test, _)| test);
        match base {
            Some(base) => self.compare_each(base, tests, scope)?,
            None => tests.try_for_each(|test| self.condition(Some(test), scope))?,
        }
        let results = branches.iter().map(|(_, result)| result).chain(otherwise);
        let results: Option<Vec<_>> = results
            .map(|result| self.expression(result, scope))
            .collect();
        Some(self.choice(results?))
    }

    /// SQLite's own CAST, whose result follows the affinity of the name, whatever the name says.
    fn cast(&mut self, operand: &Expr<'_>, name: &str, scope: &Scope<'_>) -> Option<Typed> {
        let value = self.expression(operand, scope)?;
        if name.contains(['"', '\'', '`', '[']) {
            // Of a name that starts with a quoted word, SQLite reads that word alone.
            return Some(Type::Unknown.into());
        }
        let named = PgType::from_declared(name);
        let name = name.to_ascii_uppercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let result = match named {
            _ if has(&["INT"]) => PgType::Int8,
            _ if has(&["CHAR", "CLOB", "TEXT"]) => PgType::Text,
            _ if has(&["BLOB"]) => PgType::Bytea,
            _ if has(&["REAL", "FLOA", "DOUB"]) => PgType::Float8,
            Some(PgType::Bool) => PgType::Bool,
            _ => PgType::Numeric,
        };
        if let Some(named) = named {
            self.note_cast(&value, named);
        }
        Some(result.into())
    }

    /// `coalesce(?1, a)::text` says less about `?1` than `?1::text` does.
    pub fn note_cast(&mut self, value: &Typed, target: PgType) {
        match value.own {
            Type::Null => self.evidence.note(value, target, Strength::Cast),
            Type::Unknown | Type::Mixed => self.evidence.note(value, target, Strength::Hint),
            Type::Known(_) => {}
        }
    }

    fn function_tail(&mut self, tail: Option<&FunctionTail<'_>>, scope: &Scope<'_>) -> Option<()> {
        let Some(tail) = tail else {
            return Some(());
        };
        if let Some(Over::Window(window)) = tail.over_clause {
            self.window(window, scope)?;
        }
        self.condition(tail.filter_clause, scope)
    }

    pub fn window(&mut self, window: &Window<'_>, scope: &Scope<'_>) -> Option<()> {
        self.expressions(window.partition_by.unwrap_or_default(), scope)?;
        if let Some(frame) = &window.frame_clause {
            let wanted = match frame.mode {
                ast::FrameMode::Range => PgType::Numeric,
                ast::FrameMode::Rows | ast::FrameMode::Groups => PgType::Int8,
            };
            for bound in std::iter::once(&frame.start).chain(&frame.end) {
                if let FrameBound::Preceding(distance) | FrameBound::Following(distance) = bound {
                    self.operand(distance, wanted, scope)?;
                }
            }
        }
        self.order(window.order_by, scope)
    }

    pub fn order(&mut self, terms: Option<&[SortedColumn<'_>]>, scope: &Scope<'_>) -> Option<()> {
        let mut terms = terms.unwrap_or_default().iter();
        terms.try_for_each(|term| self.expression(&term.expr, scope).map(drop))
    }
}

/// The type of a sum, product or the like. Numeric holds whichever an unknown operand makes it.
pub fn arithmetic(operands: &[Typed]) -> PgType {
    let mut types = operands.iter().map(Typed::settled);
    if types.clone().all(|known| known.is_some_and(is_integer)) {
        PgType::Int8
    } else if types.clone().any(|known| known == Some(PgType::Numeric)) {
        PgType::Numeric
    } else if types.any(|known| known.is_some_and(is_float)) {
        PgType::Float8
    } else {
        PgType::Numeric
    }
}

fn literal_type(literal: &Literal<'_>) -> Typed {
    match literal {
        Literal::Numeric(digits) => number_type(digits),
        Literal::Blob(_) => PgType::Bytea.into(),
        Literal::Null => Type::Null.into(),
        Literal::Keyword(_) => Type::Unknown.into(),
        Literal::String(_)
        | Literal::CurrentDate
        | Literal::CurrentTime
        | Literal::CurrentTimestamp => PgType::Text.into(),
    }
}

fn number_type(digits: &str) -> Typed {
    let is_whole = digits.contains(['x', 'X']) || digits.replace('_', "").parse::<i64>().is_ok();
    let known = if is_whole {
        PgType::Int8
    } else {
        PgType::Float8
    };
    Typed {
        is_number_literal: true,
        ..known.into()
    }
}
