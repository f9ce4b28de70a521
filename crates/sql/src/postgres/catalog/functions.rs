//! The functions that read the catalog. A translated statement calls them all through [`CALL`].

use std::sync::LazyLock;

use super::model::{Namespace, Relation, Source, position_of};
use super::references::{self, missing};
use super::rights::{self, OWNER, OWNER_OID, Role};
use super::tables::UTF8;
use super::{Catalog, Database, Grant, definitions, oid, sizes, types};
use crate::postgres::Type::{self, *};
use crate::postgres::array;
use crate::{Code, Datum, Error, Result, Value};

/// The SQL function whose first argument names one of these, and whose others are that one's.
pub const CALL: &str = "pg_catalog_call";

/// PostgreSQL's functions that convert arrays, with their OIDs. They are listed, and cannot be called.
pub(super) const ARRAY_FUNCTIONS: [(&str, u32); 4] = [
    ("array_in", 750),
    ("array_out", 751),
    ("array_recv", 2400),
    ("array_send", 2401),
];

type Body = fn(Catalog<'_>, &[Value<'_>]) -> Result<Datum>;

pub(super) struct Procedure {
    pub oid: u32,
    pub name: &'static str,
    pub parameters: &'static [Type],
    /// How many arguments it needs at least.
    pub required: usize,
    pub result: Type,
    pub body: Option<Body>,
}

/// A line has a function's names, its parameters, how many of them are needed, its result and its body.
macro_rules! functions {
    ($($($name:literal)|+ ($($parameter:ident),*) $required:literal -> $result:expr => $body:expr;)*) => {
        [$((&[$($name),+][..], &[$($parameter),*] as &'static [Type], $required, $result, $body as Body)),*]
    };
}

/// In order of name.
pub(super) fn procedures() -> &'static [Procedure] {
    static ALL: LazyLock<Vec<Procedure>> = LazyLock::new(|| {
        let declared = functions! {
            "format_type" (Oid, Int4) 2 -> Text => format_type;
            "oidvectortypes" (OidVector) 1 -> Text => |_, it| type_list(it[0]);
            "pg_get_expr" (Text, Oid, Bool) 2 -> Text => |_, it| Ok(expression(it));
            "pg_get_indexdef" (Oid, Int4, Bool) 1 -> Text => index_definition;
            "pg_get_constraintdef" (Oid, Bool) 1 -> Text => constraint_definition;
            "pg_get_viewdef" (Text, Bool) 1 -> Text
                => |catalog, it| about(catalog, it[0], |it| Ok(definitions::view(it)));
            "pg_get_triggerdef" (Oid, Bool) 1 -> Text => trigger_definition;
            "pg_get_serial_sequence" (Text, Text) 2 -> Text => serial_sequence;
            "pg_get_userbyid" (Oid) 1 -> Name => user_by_id;
            "pg_get_function_result" (Oid) 1 -> Text
                => |_, it| Ok(signature(it[0], |it| std::slice::from_ref(&it.result)));
            "pg_get_function_arguments" | "pg_get_function_identity_arguments" (Oid) 1 -> Text
                => |_, it| Ok(signature(it[0], |it| it.parameters));
            "obj_description" (Oid, Name) 1 -> Text
                => |catalog, it| comment(catalog, it[0], it.get(1).is_none_or(|class| text(*class) == "pg_class").then_some(0));
            "col_description" (Oid, Int4) 2 -> Text => |catalog, it| comment(catalog, it[0], integer(it[1]));
            // Nothing else has a comment, and there are no rules, partitions or functions of a user's.
            "shobj_description" (Oid, Name) 1 -> Text => nothing;
            "pg_get_ruledef" (Oid, Bool) 1 -> Text => nothing;
            "pg_get_statisticsobjdef" | "pg_get_statisticsobjdef_columns" | "pg_get_partkeydef"
                | "pg_get_partition_constraintdef" | "pg_get_functiondef" | "pg_get_function_sqlbody"
                (Oid) 1 -> Text => nothing;
            "pg_tablespace_location" (Oid) 1 -> Text => |_, _| Ok(String::new().into());
            "pg_tablespace_size" (Text) 1 -> Int8 => total_size;

            "pg_table_is_visible" (Oid) 1 -> Bool => table_is_visible;
            "pg_type_is_visible" (Oid) 1 -> Bool
                => |_, it| Ok(optional(oid::from_value(it[0]).and_then(types::find).map(|_| true)));
            // All of these are in `pg_catalog`.
            "pg_function_is_visible" | "pg_collation_is_visible" | "pg_conversion_is_visible" | "pg_operator_is_visible"
                | "pg_opclass_is_visible" | "pg_opfamily_is_visible" | "pg_statistics_obj_is_visible"
                | "pg_ts_config_is_visible" | "pg_ts_dict_is_visible" | "pg_ts_parser_is_visible"
                | "pg_ts_template_is_visible" (Oid) 1 -> Bool => |_, _| Ok(true.into());
            "pg_relation_is_publishable" (RegClass) 1 -> Bool
                => |catalog, it| about(catalog, it[0], |_| Ok(Some(false)));
            "pg_my_temp_schema" () 0 -> Oid => temporary_schema;
            "pg_is_other_temp_schema" (Oid) 1 -> Bool => |_, _| Ok(false.into());
            "current_schemas" (Bool) 1 -> Name.array() => current_schemas;

            "to_regclass" (Text) 1 -> RegClass => |catalog, it| find(catalog, RegClass, it[0]);
            "to_regtype" (Text) 1 -> RegType => |catalog, it| find(catalog, RegType, it[0]);
            "to_regproc" (Text) 1 -> RegProc => |catalog, it| find(catalog, RegProc, it[0]);
            "to_regprocedure" (Text) 1 -> RegProcedure => |catalog, it| find(catalog, RegProcedure, it[0]);
            "to_regnamespace" (Text) 1 -> RegNamespace => |catalog, it| find(catalog, RegNamespace, it[0]);
            "to_regrole" (Text) 1 -> RegRole => |catalog, it| find(catalog, RegRole, it[0]);

            "has_table_privilege" | "has_any_column_privilege" (Text, Text, Text) 2 -> Bool => table_privilege;
            "has_column_privilege" (Text, Text, Text, Text) 3 -> Bool => column_privilege;
            "has_schema_privilege" (Text, Text, Text) 2 -> Bool => schema_privilege;
            "has_database_privilege" (Text, Text, Text) 2 -> Bool => database_privilege;
            "has_sequence_privilege" (Text, Text, Text) 2 -> Bool => table_privilege;
            "pg_has_role" (Text, Text, Text) 2 -> Bool => has_role;

            "pg_relation_size" | "pg_table_size" (RegClass) 1 -> Int8
                => |catalog, it| about(catalog, it[0], |it| sizes::own(catalog, it).map(Some));
            "pg_indexes_size" (RegClass) 1 -> Int8
                => |catalog, it| about(catalog, it[0], |it| sizes::of_indexes(catalog, it).map(Some));
            "pg_total_relation_size" (RegClass) 1 -> Int8
                => |catalog, it| about(catalog, it[0], |it| sizes::total(catalog, it).map(Some));
            "pg_database_size" (Text) 1 -> Int8
                => |catalog, it| Ok(optional(database(catalog, it[0])?.and_then(|it| Some(it.size? as i64))));
            "pg_size_pretty" (Int8) 1 -> Text => |_, it| Ok(optional(integer(it[0]).map(sizes::pretty)));

            "getdatabaseencoding" | "pg_client_encoding" () 0 -> Name => |_, _| Ok("UTF8".to_owned().into());
            "pg_encoding_to_char" (Int4) 1 -> Name
                => |_, it| Ok(String::from(if integer(it[0]) == Some(UTF8) { "UTF8" } else { "" }).into());
            "pg_char_to_encoding" (Name) 1 -> Int4
                => |_, it| Ok(Datum::Integer(if text(it[0]).eq_ignore_ascii_case("UTF8") { UTF8 } else { -1 }));
            // Every node takes writes, since a follower forwards them.
            "pg_is_in_recovery" () 0 -> Bool => |_, _| Ok(false.into());
        };
        let mut all = Vec::new();
        let mut add = |oid, name, parameters, required, result, body| {
            all.push(Procedure {
                oid,
                name,
                parameters,
                required,
                result,
                body,
            });
        };
        for (names, parameters, required, result, body) in declared {
            for name in names {
                add(
                    oid::of(&[name]),
                    *name,
                    parameters,
                    required,
                    result,
                    Some(body),
                );
            }
        }
        for (name, oid) in ARRAY_FUNCTIONS {
            add(oid, name, &[], 0, Text, None);
        }
        all.sort_by_key(|procedure| procedure.name);
        all
    });
    &ALL
}

pub(super) fn procedure(oid: u32) -> Option<&'static Procedure> {
    procedures().iter().find(|procedure| procedure.oid == oid)
}

pub(super) fn named(name: &str) -> Option<&'static Procedure> {
    let all = procedures();
    Some(&all[all.binary_search_by_key(&name, |it| it.name).ok()?])
}

impl Procedure {
    pub fn signature(&self) -> String {
        let types = self
            .parameters
            .iter()
            .map(|&kind| types::sql_name(kind, -1));
        format!("{}({})", self.name, Vec::from_iter(types).join(","))
    }

    pub fn takes(&self, arguments: usize) -> bool {
        self.body.is_some() && (self.required..=self.parameters.len()).contains(&arguments)
    }
}

/// What a cast calls, with a value and the code of a type such as `regclass`.
pub(super) const TO_OID: &str = "to_oid";
pub(super) const TO_NAME: &str = "to_name";

pub(super) fn call(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let invalid = || {
        Error::new(
            Code::InvalidArgument,
            format!("invalid arguments to {CALL}()"),
        )
    };
    let (name, arguments) = arguments.split_first().ok_or_else(invalid)?;
    let name = text(*name);
    // `format_type` alone has a use for NULL.
    let needed = if name == "format_type" { 1 } else { usize::MAX };
    if arguments.iter().take(needed).any(|it| *it == Value::Null) {
        return Ok(Datum::Null);
    }
    if let (TO_OID | TO_NAME, &[value, Value::Integer(code)]) = (name, arguments) {
        let kind = Type::from_code(code).ok_or_else(invalid)?;
        return references::convert(catalog, value, kind, name == TO_NAME);
    }
    let found = named(name).filter(|it| it.takes(arguments.len()));
    found.and_then(|it| it.body).ok_or_else(invalid)?(catalog, arguments)
}

fn text(value: Value<'_>) -> &str {
    value.as_str().unwrap_or_default()
}

fn integer(value: Value<'_>) -> Option<i64> {
    match value {
        Value::Real(real) => Some(real as i64),
        _ => value.as_integer().or_else(|| text(value).parse().ok()),
    }
}

fn is_true(value: Option<&Value<'_>>) -> bool {
    value.is_some_and(|value| integer(*value).is_some_and(|truth| truth != 0))
}

fn optional(result: Option<impl Into<Datum>>) -> Datum {
    result.map_or(Datum::Null, Into::into)
}

fn nothing(_: Catalog<'_>, _: &[Value<'_>]) -> Result<Datum> {
    Ok(Datum::Null)
}

/// Something about the relation that an argument names, or NULL if the argument is an OID that is not in use.
fn about<'a, T: Into<Datum>>(
    catalog: Catalog<'a>,
    name: Value<'_>,
    answer: impl FnOnce(&'a Relation) -> Result<Option<T>>,
) -> Result<Datum> {
    let answer = references::relation(catalog, name)?.map(answer);
    Ok(optional(answer.transpose()?.flatten()))
}

fn comment(catalog: Catalog<'_>, table: Value<'_>, column: Option<i64>) -> Result<Datum> {
    about(catalog, table, |table| {
        let found = table
            .comments
            .iter()
            .find(|(number, _)| Some(*number as i64) == column);
        Ok(found.map(|(_, text)| text.clone()))
    })
}

fn find(catalog: Catalog<'_>, kind: Type, name: Value<'_>) -> Result<Datum> {
    Ok(optional(
        references::find(catalog, kind, text(name))?.map(i64::from),
    ))
}

fn type_name(oid: Option<u32>, modifier: i64) -> String {
    match oid.and_then(types::find) {
        Some(entry) => {
            (entry.kind).map_or_else(|| entry.name.clone(), |it| types::sql_name(it, modifier))
        }
        None if oid == Some(0) => "-".to_owned(),
        None => "???".to_owned(),
    }
}

fn format_type(_: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let modifier = integer(arguments[1]).unwrap_or(-1);
    Ok(type_name(oid::from_value(arguments[0]), modifier).into())
}

fn type_list(oids: Value<'_>) -> Result<Datum> {
    const MOST_ARGUMENTS: usize = 100;
    let oids = array::Array::stored(oids)?;
    if oids.length() > MOST_ARGUMENTS {
        return Err(Error::new(
            Code::TooBig,
            "an oidvector has too many elements",
        ));
    }
    let names = (oids.elements()).map(|oid| type_name(oid.and_then(|oid| oid.parse().ok()), -1));
    Ok(Vec::from_iter(names).join(", ").into())
}

fn signature(oid: Value<'_>, part: fn(&Procedure) -> &[Type]) -> Datum {
    optional(oid::from_value(oid).and_then(procedure).map(|found| {
        let names = part(found).iter().map(|&kind| types::sql_name(kind, -1));
        Vec::from_iter(names).join(", ")
    }))
}

/// The catalog has expressions as text already. The pretty form has no brackets around the whole.
fn expression(arguments: &[Value<'_>]) -> Datum {
    match is_true(arguments.get(2)) {
        true => definitions::without_brackets(text(arguments[0]))
            .to_owned()
            .into(),
        false => arguments[0].into(),
    }
}

fn index_definition(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let schema = catalog.schema()?;
    let number = arguments.get(1).and_then(|it| integer(*it)).unwrap_or(0);
    about(catalog, arguments[0], |relation| {
        Ok(relation.index().map(|index| {
            if number == 0 {
                return definitions::index(
                    schema,
                    &relation.name,
                    index,
                    is_true(arguments.get(2)),
                );
            }
            let term = index.terms.get((number as usize).wrapping_sub(1));
            let columns = schema.relations[index.table].declared_columns();
            term.map_or_else(String::new, |term| definitions::term_value(term, columns))
        }))
    })
}

fn constraint_definition(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let schema = catalog.schema()?;
    let found = oid::from_value(arguments[0]).and_then(|oid| schema.constraint(oid));
    Ok(optional(found.map(|(table, constraint)| {
        definitions::constraint(schema, table, constraint, is_true(arguments.get(1)))
    })))
}

fn trigger_definition(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let schema = catalog.schema()?;
    let found = oid::from_value(arguments[0]).and_then(|oid| schema.trigger(oid));
    Ok(optional(found.map(|trigger| trigger.definition.clone())))
}

fn serial_sequence(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    about(catalog, arguments[0], |table| {
        let (columns, name) = (catalog.columns(table)?, text(arguments[1]));
        let position = position_of(columns, name);
        let position = position.ok_or_else(|| missing(Code::UndefinedColumn, "column", name))?;
        Ok(match columns[position].source {
            Source::Identity { sequence, .. } => {
                Some(definitions::qualified_name(&catalog.relations()?[sequence]))
            }
            _ => None,
        })
    })
}

fn user_by_id(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let name = match oid::from_value(arguments[0]).unwrap_or(0) {
        OWNER_OID => OWNER.to_owned(),
        oid => (catalog.role(oid)?)
            .map_or_else(|| format!("unknown (OID={oid})"), |role| role.name.clone()),
    };
    Ok(name.into())
}

fn table_is_visible(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let schema = catalog.schema()?;
    about(catalog, arguments[0], |it| Ok(Some(schema.is_visible(it))))
}

fn temporary_schema(catalog: Catalog<'_>, _: &[Value<'_>]) -> Result<Datum> {
    let temporary = (catalog.namespaces()?.iter()).find(|it| **it == Namespace::Temporary);
    Ok(Datum::Integer(temporary.map_or(0, |it| it.oid().into())))
}

fn current_schemas(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let path = match is_true(arguments.first()) {
        true => catalog.namespaces()?,
        false => &[Namespace::Public],
    };
    let searched = path.iter().filter(|it| **it != Namespace::Information);
    Ok(array::literal(searched.map(|it| Some(it.name()))).into())
}

fn database<'a>(catalog: Catalog<'a>, name: Value<'_>) -> Result<Option<&'a Database>> {
    let mut all = catalog.databases()?.iter();
    match name {
        Value::Integer(oid) => Ok(all.find(|it| i64::from(oid::of_exact(&it.name)) == oid)),
        _ => (all.find(|it| it.name == text(name)).map(Some))
            .ok_or_else(|| missing(Code::UndefinedObject, "database", text(name))),
    }
}

/// All databases are in the one tablespace.
fn total_size(catalog: Catalog<'_>, _: &[Value<'_>]) -> Result<Datum> {
    let sizes = catalog.databases()?.iter().filter_map(|it| it.size);
    Ok(Datum::Integer(sizes.sum::<u64>() as i64))
}

fn role<'a>(catalog: Catalog<'a>, name: Value<'_>) -> Result<Option<&'a Role>> {
    match name {
        Value::Integer(_) => catalog.role(oid::from_value(name).unwrap_or(0)),
        _ => catalog.role_named(text(name)),
    }
}

/// Splits the arguments of an inquiry into its role, which is the session's unless it is given first, and the last `N`.
fn inquiry<'a, 'v, const N: usize>(
    catalog: Catalog<'a>,
    arguments: &[Value<'v>],
) -> Result<(&'a Role, [Value<'v>; N])> {
    let (first, rest) = arguments
        .split_last_chunk()
        .expect("the arguments were counted");
    let role = match first.first() {
        Some(&name) => role(catalog, name)?
            .ok_or_else(|| missing(Code::UndefinedObject, "role", text(name)))?,
        None => catalog.current_role()?,
    };
    Ok((role, *rest))
}

fn may_use(role: &Role, table: &Relation, wanted: Value<'_>) -> Result<Option<bool>> {
    let needed = |privilege: &str| match privilege {
        "SELECT" => Some(Grant::Read),
        "USAGE" => Some(Grant::Write),
        _ => (rights::ON_TABLES.iter().any(|it| it.0 == privilege)).then_some(Grant::Write),
    };
    rights::has_any(role, role.access_in(table.namespace), text(wanted), needed).map(Some)
}

fn table_privilege(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let (role, [table, wanted]) = inquiry(catalog, arguments)?;
    about(catalog, table, |table| may_use(role, table, wanted))
}

fn column_privilege(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let (role, [table, column, wanted]) = inquiry(catalog, arguments)?;
    about(catalog, table, |table| {
        let columns = catalog.columns(table)?;
        match integer(column) {
            Some(number) if !(1..=columns.len() as i64).contains(&number) => Ok(None),
            None if position_of(columns, text(column)).is_none() => {
                Err(missing(Code::UndefinedColumn, "column", text(column)))
            }
            _ => may_use(role, table, wanted),
        }
    })
}

fn schema_privilege(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let (role, [name, wanted]) = inquiry(catalog, arguments)?;
    let Some(namespace) = Namespace::from_oid(references::resolve(catalog, RegNamespace, name)?)
    else {
        return Ok(Datum::Null);
    };
    let needed = |privilege: &str| match privilege {
        "USAGE" => Some(Grant::Read),
        _ => (privilege == "CREATE").then_some(Grant::Write),
    };
    Ok(rights::has_any(role, role.access_in(namespace), text(wanted), needed)?.into())
}

fn database_privilege(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let (role, [name, wanted]) = inquiry(catalog, arguments)?;
    let Some(database) = database(catalog, name)? else {
        return Ok(Datum::Null);
    };
    let access = match role.is_superuser || !role.is_user() {
        true => Some(Grant::Write),
        false => (database.grants.iter().find(|it| it.0 == role.name)).map(|it| it.1),
    };
    let needed = |privilege: &str| match privilege {
        "CONNECT" | "TEMP" | "TEMPORARY" => Some(Grant::Read),
        _ => (privilege == "CREATE").then_some(Grant::Write),
    };
    Ok(rights::has_any(role, access, text(wanted), needed)?.into())
}

/// Clients also ask about PostgreSQL's predefined roles, whose powers only a superuser has here.
fn has_role(catalog: Catalog<'_>, arguments: &[Value<'_>]) -> Result<Datum> {
    let (member, [name, wanted]) = inquiry(catalog, arguments)?;
    let is_member = match role(catalog, name)? {
        Some(role) => member.is_member_of(role),
        None if name.as_str().is_none_or(|name| name.starts_with("pg_")) => member.is_superuser,
        None => return Err(missing(Code::UndefinedObject, "role", text(name))),
    };
    let needed =
        |privilege: &str| matches!(privilege, "MEMBER" | "USAGE" | "SET").then_some(Grant::Read);
    Ok(rights::has_any(
        member,
        is_member.then_some(Grant::Read),
        text(wanted),
        needed,
    )?
    .into())
}
