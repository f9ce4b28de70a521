//! Any definition is translated or refused, and never comes to need the server's own functions.

use dolerite_fuzzkit::{Check, seeds};

use crate::postgres::bind::{Relations, Schema};
use crate::postgres::{Context, Zone, may_call_function, translate};
use crate::{Code, Result, Values};

struct Empty;

impl Schema for Empty {
    fn rows(&mut self, _: &str, _: &Values) -> Result<Vec<Values>> {
        Ok(Vec::new())
    }
}

pub const TRANSLATIONS: Check = Check {
    holds: |input| {
        let sql = String::from_utf8_lossy(input);
        let context = Context {
            database: "app",
            user: "ada",
            server_version: "16",
            zone: &Zone::default(),
        };
        let translation = match translate(&sql, &[], context, &mut Empty, &mut Relations::default())
        {
            Ok(translation) => translation,
            Err(error) => {
                assert_ne!(error.code(), Code::Internal, "{error}");
                return false;
            }
        };
        let is_stored = |statement: &&String| {
            let definition = crate::definition::Definition::parse(statement);
            definition.is_ok_and(|read| !matches!(read, crate::definition::Definition::Table(table) if table.query.is_some()))
        };
        for statement in translation.statements.iter().filter(is_stored) {
            assert!(
                may_call_function(&sql) || !may_call_function(statement),
                "{statement}"
            );
        }
        true
    },
    seeds: || {
        seeds([
            "CREATE UNLOGGED TABLE IF NOT EXISTS public.t (id serial, PRIMARY KEY (id), at timestamp(3) with time zone \
             DEFAULT now(), p numeric(9, 2) DEFAULT '1.5' CHECK (p > 0), a varchar(5)[] COLLATE \"C\") WITH (fillfactor = 9)",
            "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (START WITH 5 NO CYCLE) PRIMARY KEY, ok bool DEFAULT E't', \
             n text GENERATED ALWAYS AS (id::text) STORED REFERENCES public.p, UNIQUE NULLS DISTINCT (ok) INCLUDE (n))",
            "CREATE TEMP TABLE c (a) AS SELECT '1.5'::numeric(4, 1), true AS b WITH NO DATA",
            "CREATE UNIQUE INDEX CONCURRENTLY ON ONLY public.t USING btree (lower(a) text_pattern_ops NULLS LAST) WHERE \"b\"",
            "CREATE OR REPLACE VIEW public.v AS SELECT a::text FROM public.t",
            "CREATE TRIGGER r AFTER INSERT ON public.t WHEN new.a BEGIN UPDATE public.u SET a = now(); END",
            "ALTER TABLE public.t ADD id bigserial, ALTER a TYPE bool USING a::int > 0, ALTER b SET DEFAULT '{}'::jsonb",
            "COMMENT ON COLUMN public.t.a IS 'text'",
            "DROP TRIGGER IF EXISTS r ON t CASCADE",
            "VACUUM (ANALYZE)",
        ])
    },
};
