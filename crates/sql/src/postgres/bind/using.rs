//! Joins by the names of columns: `USING` and `NATURAL`.
//!
//! SQLite compares the stored values. Where equal values can be spelled differently, the join gets an `ON` instead.

use super::scope::{Field, Role, SharedColumn, Source};
use super::{Binder, cost, joins};
use crate::Result;
use crate::postgres::emit::{Emitter, Target, Typed};
use crate::postgres::{Type, decimal, rules, time};
use crate::syntax::{Join, Span, Tables};

/// The two columns that a name joins.
struct Pair {
    /// The position of the leftmost source that has the name.
    owner: usize,
    left: SharedColumn,
    right: SharedColumn,
}

impl Pair {
    fn needs_condition(&self, target: Target) -> bool {
        let (left, right) = (&self.left.value, &self.right.value);
        let has_spellings = |value: &Typed| {
            value.foreign().is_some_and(time::is_temporal) || decimal::is_computed(value)
        };
        self.left.is_rewritten
            || self.right.is_rewritten
            || match target {
                Target::Direct => has_spellings(left) || has_spellings(right),
                Target::Stored => self.has_different_moments(),
                Target::Existing => false,
            }
    }

    fn has_different_moments(&self) -> bool {
        let kinds = [&self.left, &self.right].map(|side| side.value.foreign());
        kinds[0] != kinds[1] && kinds.iter().all(|kind| kind.is_some_and(Type::is_moment))
    }

    /// The two sides, as values that rules can rewrite.
    fn values(&self, emitter: &mut Emitter<'_>) -> [Typed; 2] {
        [&self.left, &self.right].map(|side| Typed {
            span: emitter.placeholder(side.sql.clone()),
            ..side.value.clone()
        })
    }
}

/// Binds the `USING` or `NATURAL` of a join, if it has one, between the sources before it and its own.
pub fn join(
    binder: &mut Binder<'_>,
    tables: &Tables<'_>,
    join: &Join<'_>,
    (left, right): (&mut [Source], &mut [Source]),
) -> Result<()> {
    let names = match join.natural {
        Some(_) => {
            let unmerged = right.iter().flat_map(|source| {
                let is_own =
                    |field: &&Field| !source.merged.iter().any(|name| field.is_named(name));
                source.visible_fields().filter(is_own)
            });
            Vec::from_iter(unmerged.map(|field| field.name.clone()))
        }
        None => Vec::from_iter(join.using.iter().map(|name| name.text().into_owned())),
    };
    if names.is_empty() {
        return Ok(());
    }
    let width = |source: &Source| 1 + source.fields.len() + source.shared.len();
    let width: usize = left.iter().chain(&*right).map(width).sum();
    binder.spend(
        names.len() * (cost::COPY_NAME + width / cost::NAMES_PER_STEP) + tables.joins.len(),
    )?;
    let pair = |name: &String| {
        let (owner, left) = column(left, name, join)?;
        let (_, right) = column(right, name, join)?;
        Some(Pair { owner, left, right })
    };
    let pairs = Vec::from_iter(names.iter().filter_map(pair));
    // A name in `USING` that one side lacks is left for SQLite to report.
    let is_rewritten = (join.natural.is_some() || pairs.len() == names.len())
        && (pairs.iter()).any(|pair| pair.needs_condition(binder.emitter.target()));
    if is_rewritten {
        let can_key = !tables.joins.iter().any(|join| join.keeps_right)
            && joins::joins_source(join, &right[0]);
        write_condition(binder, join, &pairs, can_key)?;
    }
    for pair in pairs {
        binder.spend(cost::COPY_NAME * right.len())?;
        for source in right.iter_mut() {
            source.merged.push(pair.left.name.clone());
        }
        if is_rewritten || join.keeps_right || pair.has_different_moments() {
            let shared = shared_column(&mut binder.emitter, join, &pair, is_rewritten)?;
            // Each full join of a chain repeats the SQL of those before it.
            binder.spend(shared.sql.len())?;
            left[pair.owner].shared.push(shared);
        }
    }
    Ok(())
}

/// What a bare name stands for on one side of a join, and the position of its source.
fn column(sources: &[Source], name: &str, join: &Join<'_>) -> Option<(usize, SharedColumn)> {
    sources.iter().enumerate().find_map(|(position, source)| {
        let field = source.field(name);
        let field = field.filter(|field| join.natural.is_none() || field.role != Role::Hidden)?;
        let own = || SharedColumn {
            name: field.name.clone(),
            value: field.value.clone(),
            sql: source.qualified(field),
            is_rewritten: field.sql.is_some(),
        };
        Some((
            position,
            source.shared_column(name).cloned().unwrap_or_else(own),
        ))
    })
}

fn write_condition(
    binder: &mut Binder<'_>,
    join: &Join<'_>,
    pairs: &[Pair],
    can_key: bool,
) -> Result<()> {
    let mut terms = Vec::new();
    for pair in pairs {
        let [left, right] = pair.values(&mut binder.emitter).map(|value| Typed {
            is_searched: true,
            ..value
        });
        if can_key
            && pairs.len() == 1
            && !binder.emitter.is_stored()
            && let Some(sql) = joins::through_spellings(binder, join, &right, &left)
        {
            terms.push(sql);
            continue;
        }
        let emitter = &mut binder.emitter;
        terms.extend(rules::compare(
            emitter,
            joins::equality(left.clone(), right.clone(), None),
        )?);
        terms.push(format!(
            "{} = {}",
            emitter.operand(&left),
            emitter.operand(&right)
        ));
    }
    let (emitter, table) = (&mut binder.emitter, join.table.span);
    let condition = format!(" ON {}", terms.join(" AND "));
    match join.natural {
        Some(word) => {
            emitter.edit(word, "");
            let whole = Span {
                end: join.end,
                ..table
            };
            emitter.edit(whole, emitter.text(whole) + &condition);
        }
        None => emitter.edit(
            Span {
                start: table.end,
                end: join.end,
            },
            condition,
        ),
    }
    Ok(())
}

/// The column has the value of the side whose rows are all kept, in a type that holds the values of both.
fn shared_column(
    emitter: &mut Emitter<'_>,
    join: &Join<'_>,
    pair: &Pair,
    has_condition: bool,
) -> Result<SharedColumn> {
    let (mut sides, is_full) = (pair.values(emitter), join.keeps_left && join.keeps_right);
    let mut value = sides[usize::from(join.keeps_right)].clone();
    if is_full || pair.has_different_moments() {
        value = rules::unify(emitter, Span::default(), &mut sides)?.as_column();
    }
    Ok(SharedColumn {
        name: pair.left.name.clone(),
        value,
        sql: match is_full {
            true => format!("coalesce({})", emitter.list(&sides)),
            false => emitter.sql(&sides[usize::from(join.keeps_right)]),
        },
        is_rewritten: has_condition || sides.iter().any(|side| emitter.is_changed(side.span)),
    })
}
