//! The functions that tell about the session and the server.

use crate::postgres::Type;
use crate::postgres::emit::Emitter;
use crate::postgres::rules::{Call, Family, Outcome};
use crate::quote_text;
use crate::syntax::Span;

pub struct Rules;

impl Family for Rules {
    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let context = emitter.context();
        let text = match call.name() {
            "current_database" => context.database,
            "pg_advisory_unlock_all" => "",
            "version" => &format!("PostgreSQL {}", context.server_version),
            name => return self.keyword(emitter, call.span, name),
        };
        emitter.require_direct(call.span)?;
        Ok(Some(emitter.replace(
            call.span,
            quote_text(text),
            Type::Text,
        )))
    }

    fn keyword(&self, emitter: &mut Emitter<'_>, span: Span, word: &str) -> Outcome {
        let context = emitter.context();
        let text = match word {
            "current_catalog" => context.database,
            "current_schema" => "main",
            "current_user" | "session_user" => context.user,
            _ => return Ok(None),
        };
        emitter.require_direct(span)?;
        Ok(Some(emitter.replace(span, quote_text(text), Type::Text)))
    }
}
