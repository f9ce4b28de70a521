//! The least that a plan needs: `$n` as `?n`, declared types alone, and no catalog queries.

pub mod dialect {
    use dolerite_node::sql::{Kind, tokens};

    use crate::postgres::error::Result;

    #[expect(dead_code, reason = "no rewrite here depends on the session")]
    pub struct Context<'a> {
        pub database: &'a str,
        pub user: &'a str,
    }

    pub struct Rewritten {
        pub statements: Vec<String>,
        pub tag: Option<&'static str>,
    }

    pub fn rewrite(sql: &str, _: &Context<'_>) -> Result<Rewritten> {
        let mut numbered = sql.to_owned();
        for token in tokens(sql).filter(|token| token.kind == Kind::Parameter) {
            if token
                .text
                .strip_prefix('$')
                .is_some_and(|n| n.parse::<u32>().is_ok())
            {
                numbered.replace_range(token.start..=token.start, "?");
            }
        }
        Ok(Rewritten {
            statements: vec![numbered],
            tag: None,
        })
    }
}

#[path = "typing/pg_type.rs"]
#[allow(dead_code, reason = "the types have more uses than these")]
mod pg_type;

pub mod typing {
    use dolerite_node::{Description, Session};

    use super::dialect::Rewritten;
    pub use super::pg_type::PgType;

    pub struct Inferred {
        pub parameters: Vec<Option<PgType>>,
        pub columns: Vec<Option<PgType>>,
    }

    pub fn infer(_: &mut Session, _: &Rewritten, description: &Description) -> Inferred {
        let declared = description
            .columns
            .iter()
            .map(|column| column.declared_type.as_deref());
        Inferred {
            parameters: vec![None; description.parameters.len()],
            columns: declared.map(|name| PgType::from_declared(name?)).collect(),
        }
    }
}

pub mod catalog {
    use dolerite_node::{Error, Session, Values};

    use super::typing::PgType;

    pub enum CatalogQuery {}

    pub fn recognize(_: &str) -> Option<CatalogQuery> {
        None
    }

    impl CatalogQuery {
        pub fn columns(&self) -> Vec<(String, PgType)> {
            match *self {}
        }

        pub fn parameter_count(&self) -> usize {
            match *self {}
        }

        pub async fn answer(&self, _: &mut Session, _: &Values) -> Result<Vec<Values>, Error> {
            match *self {}
        }
    }
}
