//! The PostgreSQL types that values are described as, and the SQLite declarations that mean them.

/// The digits of `numeric(precision, scale)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digits {
    /// Only a declaration or a cast has a precision. The result of arithmetic has none.
    pub precision: Option<u16>,
    /// The digits after the point, if every value has the same number of them.
    pub scale: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    /// SQLite's own `NUMERIC`: an integer or a real, with SQLite's arithmetic.
    Numeric,
    /// A `numeric` whose arithmetic is exact.
    Decimal(Digits),
    Text,
    Varchar,
    Bytea,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
    Uuid,
    Json,
    Jsonb,
    /// The catalog's type for names.
    Name,
    /// The catalog's `"char"`.
    Char,
    Oid,
    RegClass,
    RegType,
    RegProc,
    RegProcedure,
    RegOperator,
    RegNamespace,
    RegRole,
    /// The catalog's lists, such as `1 2`. They work as arrays whose first subscript is 0.
    Int2Vector,
    OidVector,
    Array(&'static Type),
}

/// Each type that is no array, with its name in `pg_type`, its OID and the OID of its array type.
static SCALARS: [(Type, &str, u32, u32); 30] = [
    (Type::Bool, "bool", 16, 1000),
    (Type::Int2, "int2", 21, 1005),
    (Type::Int4, "int4", 23, 1007),
    (Type::Int8, "int8", 20, 1016),
    (Type::Float4, "float4", 700, 1021),
    (Type::Float8, "float8", 701, 1022),
    (Type::Numeric, "numeric", 1700, 1231),
    (Type::Text, "text", 25, 1009),
    (Type::Varchar, "varchar", 1043, 1015),
    (Type::Bytea, "bytea", 17, 1001),
    (Type::Date, "date", 1082, 1182),
    (Type::Time, "time", 1083, 1183),
    (Type::Timestamp, "timestamp", 1114, 1115),
    (Type::TimestampTz, "timestamptz", 1184, 1185),
    (Type::Interval, "interval", 1186, 1187),
    (Type::Uuid, "uuid", 2950, 2951),
    (Type::Json, "json", 114, 199),
    (Type::Jsonb, "jsonb", 3802, 3807),
    (Type::Name, "name", 19, 1003),
    (Type::Char, "char", 18, 1002),
    (Type::Oid, "oid", 26, 1028),
    (Type::RegClass, "regclass", 2205, 2210),
    (Type::RegType, "regtype", 2206, 2211),
    (Type::RegProc, "regproc", 24, 1008),
    (Type::RegProcedure, "regprocedure", 2202, 2207),
    (Type::RegOperator, "regoperator", 2204, 2209),
    (Type::RegNamespace, "regnamespace", 4089, 4090),
    (Type::RegRole, "regrole", 4096, 4097),
    (Type::Int2Vector, "int2vector", 22, 1006),
    (Type::OidVector, "oidvector", 30, 1013),
];

impl Type {
    /// A decimal of any scale.
    pub const DECIMAL: Self = Self::Decimal(Digits {
        precision: None,
        scale: None,
    });

    pub fn scalars() -> impl Iterator<Item = Self> + Clone {
        SCALARS.iter().map(|entry| entry.0)
    }

    /// The entry of the type, or of its elements.
    fn entry(self) -> &'static (Type, &'static str, u32, u32) {
        let scalar = match self.element().unwrap_or(self) {
            Self::Decimal(_) => Self::Numeric,
            scalar => scalar,
        };
        let found = SCALARS.iter().find(|entry| entry.0 == scalar);
        found.expect("every scalar is listed")
    }

    pub fn oid(self) -> u32 {
        match self {
            Self::Array(_) => self.entry().3,
            _ => self.entry().2,
        }
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        SCALARS.iter().find_map(|(scalar, _, own, array)| {
            let is_array = *array == oid;
            (*own == oid)
                .then_some(*scalar)
                .or(is_array.then_some(Self::Array(scalar)))
        })
    }

    /// The type of an array of these. An array has one type however many dimensions it has.
    pub fn array(self) -> Self {
        Self::Array(&self.entry().0)
    }

    pub fn element(self) -> Option<Self> {
        match self {
            Self::Array(element) => Some(*element),
            _ => None,
        }
    }

    /// The type as one integer, which is how translated SQL names it to a function.
    pub fn code(self) -> i64 {
        let digits = match self {
            Self::Decimal(Digits { precision, scale }) => {
                1 | scale.map_or(0, |scale| i64::from(scale) + 1) << 1
                    | i64::from(precision.unwrap_or(0)) << 10
            }
            _ => 0,
        };
        i64::from(self.oid()) | digits << 16
    }

    pub fn from_code(code: i64) -> Option<Self> {
        match (Self::from_oid((code & 0xffff) as u32)?, code >> 16) {
            (plain, 0) => Some(plain),
            (Self::Numeric, digits) => Some(Self::Decimal(Digits {
                precision: Some((digits >> 10) as u16).filter(|&precision| precision > 0),
                scale: u8::try_from((digits >> 1 & 0x1ff) - 1).ok(),
            })),
            _ => None,
        }
    }

    /// Whether SQLite lacks the type, so that its literals, operators and casts follow PostgreSQL's rules.
    pub fn is_foreign(self) -> bool {
        !(self.is_integer() || self.is_float() || self.is_text() || self == Self::Numeric)
    }

    /// Whether a declared type is `SERIAL` or one of its kind.
    pub fn is_serial(declared: &str) -> bool {
        let names = [
            "serial",
            "bigserial",
            "smallserial",
            "serial2",
            "serial4",
            "serial8",
        ];
        names.iter().any(|name| declared.eq_ignore_ascii_case(name))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int2 | Self::Int4 | Self::Int8 | Self::Oid)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float4 | Self::Float8)
    }

    pub fn is_number(self) -> bool {
        self.is_integer() || self.is_float() || matches!(self, Self::Numeric | Self::Decimal(_))
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Varchar | Self::Name | Self::Char)
    }

    /// Whether the type is `date`, `timestamp` or `timestamptz`.
    pub fn is_moment(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::TimestampTz)
    }

    /// Whether the type is an OID that is read and shown as a name, such as `regclass`.
    pub fn is_reference(self) -> bool {
        use Type::*;
        matches!(
            self,
            RegClass | RegType | RegProc | RegProcedure | RegOperator | RegNamespace | RegRole
        )
    }

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Jsonb)
    }

    /// The type that a cast names. `name` is in lower case, with one space between words, and `sizes` are the
    /// numbers in its brackets.
    pub fn from_name(name: &str, sizes: &[i64]) -> Option<Self> {
        Some(match name {
            "boolean" => Self::Bool,
            "smallint" => Self::Int2,
            "int" | "integer" => Self::Int4,
            "bigint" => Self::Int8,
            "real" | "float" | "double" | "double precision" => Self::Float8,
            "numeric" | "decimal" => match *sizes {
                [] => Self::DECIMAL,
                [precision] => Self::decimal(precision, 0)?,
                [precision, scale] => Self::decimal(precision, scale)?,
                _ => return None,
            },
            "char" | "character" | "bpchar" => Self::Text,
            "character varying" | "char varying" => Self::Varchar,
            "\"char\"" => Self::Char,
            "blob" => Self::Bytea,
            "time without time zone" => Self::Time,
            "datetime" | "timestamp without time zone" => Self::Timestamp,
            "timestamp with time zone" => Self::TimestampTz,
            _ => SCALARS.iter().find(|entry| entry.1 == name)?.0,
        })
    }

    fn decimal(precision: i64, scale: i64) -> Option<Self> {
        Some(Self::Decimal(Digits {
            precision: Some(precision.try_into().ok().filter(|&digits| digits > 0)?),
            scale: Some(scale.try_into().ok()?),
        }))
    }

    /// The type of a column declared as `declared`. SQLite's integers and reals all have 64 bits, so only a name
    /// that states a narrower integer gets one.
    pub fn from_declared(declared: &str) -> Option<Self> {
        if let Some((element, _)) = declared.split_once('[') {
            return Self::from_declared(element).map(Self::array);
        }
        let declared = declared.to_ascii_uppercase();
        let has = |part: &str| declared.contains(part);
        let mut words =
            (declared.split(|c: char| !c.is_ascii_alphanumeric())).filter(|word| !word.is_empty());
        Some(match words.next()? {
            "BOOL" | "BOOLEAN" => Self::Bool,
            "INT2" | "SMALLINT" if !has("UNSIGNED") => Self::Int2,
            "INT4" if !has("UNSIGNED") => Self::Int4,
            "SERIAL" | "BIGSERIAL" | "SMALLSERIAL" => Self::Int8,
            "BYTEA" => Self::Bytea,
            "NUMERIC" | "DECIMAL" => {
                let mut sizes = words.filter_map(|word| word.parse().ok());
                let decimal = sizes
                    .next()
                    .and_then(|precision| Self::decimal(precision, sizes.next().unwrap_or(0)));
                decimal.unwrap_or(Self::Numeric)
            }
            "DATE" => Self::Date,
            "TIME" if !has("WITH TIME ZONE") => Self::Time,
            "TIMESTAMPTZ" => Self::TimestampTz,
            "TIMESTAMP" if has("WITH TIME ZONE") => Self::TimestampTz,
            "TIMESTAMP" | "DATETIME" => Self::Timestamp,
            "INTERVAL" => Self::Interval,
            "UUID" => Self::Uuid,
            "JSON" => Self::Json,
            "JSONB" => Self::Jsonb,
            // From here on, SQLite's own rules of affinity, less a word that only contains "INT".
            _ if has("INT") && !has("POINT") => Self::Int8,
            _ if has("CHAR") || has("CLOB") || has("TEXT") => Self::Text,
            _ if has("BLOB") => Self::Bytea,
            _ if has("REAL") || has("FLOA") || has("DOUB") => Self::Float8,
            _ => return None,
        })
    }
}

/// Writes the type's name in `pg_type`, with `[]` after an array's.
impl std::fmt::Display for Type {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let brackets = self.element().map_or("", |_| "[]");
        write!(formatter, "{}{brackets}", self.entry().1)
    }
}

#[cfg(test)]
mod tests {
    use super::Type::{self, *};

    #[test]
    fn declarations_map_to_types() {
        for (declared, expected) in [
            ("boolean", Some(Bool)),
            ("SMALLINT", Some(Int2)),
            ("smallint unsigned", Some(Int8)),
            ("int4", Some(Int4)),
            ("unsigned big int", Some(Int8)),
            ("varchar(20)", Some(Text)),
            ("BLOB", Some(Bytea)),
            ("floating point", Some(Float8)),
            ("numeric", Some(Numeric)),
            ("DECIMAL(10, 2)", Type::decimal(10, 2)),
            ("datetime", Some(Timestamp)),
            ("timestamp without time zone", Some(Timestamp)),
            ("timestamp with time zone", Some(TimestampTz)),
            ("interval", Some(Interval)),
            ("int[]", Some(Int8.array())),
            ("point", None),
            ("ANY", None),
            ("", None),
        ] {
            assert_eq!(Type::from_declared(declared), expected, "{declared}");
        }
    }

    #[test]
    fn each_type_has_its_own_code() {
        let decimals = [
            Type::DECIMAL,
            Type::decimal(1000, 255).unwrap(),
            Type::decimal(1, 0).unwrap(),
        ];
        for known in Type::scalars()
            .chain(Type::scalars().map(Type::array))
            .chain(decimals)
        {
            assert_eq!(Type::from_code(known.code()), Some(known));
        }
    }
}
