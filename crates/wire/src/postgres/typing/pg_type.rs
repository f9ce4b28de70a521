//! The PostgreSQL types that values are described as, and the SQLite declarations that mean them.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PgType {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Text,
    Varchar,
    Bytea,
    Date,
    Timestamp,
    TimestampTz,
    Uuid,
    Json,
    Jsonb,
}

impl PgType {
    pub const ALL: [PgType; 16] = [
        Self::Bool,
        Self::Int2,
        Self::Int4,
        Self::Int8,
        Self::Float4,
        Self::Float8,
        Self::Numeric,
        Self::Text,
        Self::Varchar,
        Self::Bytea,
        Self::Date,
        Self::Timestamp,
        Self::TimestampTz,
        Self::Uuid,
        Self::Json,
        Self::Jsonb,
    ];

    pub fn oid(self) -> u32 {
        match self {
            Self::Bool => 16,
            Self::Int2 => 21,
            Self::Int4 => 23,
            Self::Int8 => 20,
            Self::Float4 => 700,
            Self::Float8 => 701,
            Self::Numeric => 1700,
            Self::Text => 25,
            Self::Varchar => 1043,
            Self::Bytea => 17,
            Self::Date => 1082,
            Self::Timestamp => 1114,
            Self::TimestampTz => 1184,
            Self::Uuid => 2950,
            Self::Json => 114,
            Self::Jsonb => 3802,
        }
    }

    /// The name in PostgreSQL's `pg_type`, which is also what a `::` cast accepts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Int2 => "int2",
            Self::Int4 => "int4",
            Self::Int8 => "int8",
            Self::Float4 => "float4",
            Self::Float8 => "float8",
            Self::Numeric => "numeric",
            Self::Text => "text",
            Self::Varchar => "varchar",
            Self::Bytea => "bytea",
            Self::Date => "date",
            Self::Timestamp => "timestamp",
            Self::TimestampTz => "timestamptz",
            Self::Uuid => "uuid",
            Self::Json => "json",
            Self::Jsonb => "jsonb",
        }
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.oid() == oid)
    }

    /// The type of a column declared as `declared`. SQLite's integers and reals all have 64 bits,
    /// so only a name that states a narrower integer gets one.
    pub fn from_declared(declared: &str) -> Option<Self> {
        let declared = declared.to_ascii_uppercase();
        let has = |part: &str| declared.contains(part);
        let first_word = declared
            .split(|c: char| !c.is_ascii_alphanumeric())
            .find(|word| !word.is_empty())?;
        Some(match first_word {
            // SQLite accepts `INT[]`, but what such a column holds is no integer.
            _ if has("[") => return None,
            "BOOL" | "BOOLEAN" => Self::Bool,
            "INT2" | "SMALLINT" if !has("UNSIGNED") => Self::Int2,
            "INT4" if !has("UNSIGNED") => Self::Int4,
            "SERIAL" | "BIGSERIAL" => Self::Int8,
            "BYTEA" => Self::Bytea,
            "NUMERIC" | "DECIMAL" => Self::Numeric,
            "DATE" => Self::Date,
            "TIMESTAMPTZ" => Self::TimestampTz,
            "TIMESTAMP" if has("WITH TIME ZONE") => Self::TimestampTz,
            "TIMESTAMP" | "DATETIME" => Self::Timestamp,
            "UUID" => Self::Uuid,
            "JSON" => Self::Json,
            "JSONB" => Self::Jsonb,
            // From here on, SQLite's own rules of affinity, less two words that only contain "INT".
            _ if has("INT") && !has("POINT") && !has("INTERVAL") => Self::Int8,
            _ if has("CHAR") || has("CLOB") || has("TEXT") => Self::Text,
            _ if has("BLOB") => Self::Bytea,
            _ if has("REAL") || has("FLOA") || has("DOUB") => Self::Float8,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::PgType::{self, *};

    #[test]
    fn declarations_map_to_types() {
        for (declared, expected) in [
            ("boolean", Some(Bool)),
            ("SMALLINT", Some(Int2)),
            ("smallint unsigned", Some(Int8)),
            ("int4", Some(Int4)),
            ("INT", Some(Int8)),
            ("unsigned big int", Some(Int8)),
            ("varchar(20)", Some(Text)),
            ("BLOB", Some(Bytea)),
            ("float4", Some(Float8)),
            ("floating point", Some(Float8)),
            ("DECIMAL(10,2)", Some(Numeric)),
            ("date", Some(Date)),
            ("datetime", Some(Timestamp)),
            ("timestamp without time zone", Some(Timestamp)),
            ("timestamp with time zone", Some(TimestampTz)),
            ("jsonb", Some(Jsonb)),
            ("interval", None),
            ("point", None),
            ("int[]", None),
            ("ANY", None),
            ("", None),
        ] {
            assert_eq!(PgType::from_declared(declared), expected, "{declared}");
        }
    }

    #[test]
    fn no_two_types_share_an_oid() {
        for known in PgType::ALL {
            assert_eq!(PgType::from_oid(known.oid()), Some(known));
        }
    }
}
