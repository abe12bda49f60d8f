//! Which of PostgreSQL's types can make up a key, and whether a rule's columns fit its key's type.

use super::{
    catalog::Catalog,
    connection::{Connection, identifier, literal},
};
use crate::follow::{
    Rule,
    columns::{Kind, Mismatch, Value},
    source::SourceError,
};

pub(super) enum Column {
    Missing,
    Generated,
    Unsupported,
    Usable {
        kind: Kind,
        ignores: Ignores,
        /// Values that the key's type has to take.
        samples: Vec<String>,
    },
}

/// What comparisons of a column's text leave out.
#[derive(PartialEq, Eq)]
pub(super) enum Ignores {
    Nothing,
    Padding,
    Case,
}

impl Column {
    /// `described` is from the catalog's query.
    pub async fn new(connection: &mut Connection, described: &str) -> Result<Self, SourceError> {
        let Some((oid, output)) = described.split_once(':') else {
            return Ok(if described == "generated" { Self::Generated } else { Self::Missing });
        };
        let (kind, sample) = match output.rsplit('.').next().unwrap_or(output) {
            "int2out" | "int4out" | "int8out" | "oidout" => (Kind::Integer, "1"),
            "boolout" => (Kind::Boolean, "t"),
            "textout" | "varcharout" | "bpcharout" | "nameout" | "citextout" => (Kind::Text, "a"),
            "uuid_out" => (Kind::Formatted, "123e4567-e89b-42d3-a456-426614174000"),
            "date_out" => (Kind::Formatted, "2001-02-03"),
            "numeric_out" => (Kind::Formatted, "1.5"),
            "enum_out" => {
                let labels = format!(
                    "SELECT enumlabel FROM pg_enum, pg_type WHERE pg_type.oid = {} AND enumtypid IN (pg_type.oid, typbasetype)",
                    literal(oid)?
                );
                let samples = connection.query::<1>(&labels).await?.concat();
                return Ok(Self::Usable {
                    kind: Kind::Formatted,
                    ignores: Ignores::Nothing,
                    samples,
                });
            }
            _ => return Ok(Self::Unsupported),
        };
        let (ignores, sample) = match output.rsplit('.').next() {
            Some("bpcharout") => (Ignores::Padding, sample),
            Some("citextout") => (Ignores::Case, "a@b.cd"),
            _ => (Ignores::Nothing, sample),
        };
        Ok(Self::Usable { kind, ignores, samples: vec![sample.to_owned()] })
    }

    pub fn value<'a>(&self, text: Option<&'a str>) -> Value<'a> {
        (if let Self::Usable { kind, .. } = self { *kind } else { Kind::Formatted }, text)
    }

    pub fn is_padded(&self) -> bool {
        matches!(self, Self::Usable { ignores: Ignores::Padding, .. })
    }

    fn samples(&self) -> &[String] {
        if let Self::Usable { samples, .. } = self { samples } else { &[] }
    }
}

/// What is wrong with the rule's columns in `table`.
pub(super) fn problem(rule: &Rule, table: &str, columns: &[Column]) -> Option<String> {
    let unusable = rule.columns.iter().zip(columns).find_map(|(name, column)| match column {
        Column::Missing => Some(format!("{table} has no column `{name}`; write its name as it is stored, without quotes")),
        Column::Generated => Some(format!("`{name}` of {table} is generated, and so not in the log; follow the table with `all`")),
        Column::Unsupported => Some(format!("`{name}` of {table} has a type that no key can be made from; follow the table with `all`")),
        Column::Usable { .. } => None,
    });
    let rounds = columns.iter().map(|column| column.samples().len()).max().unwrap_or(1);
    unusable.or_else(|| problem_of_case(rule, table, columns)).or_else(|| {
        (0..rounds).find_map(|round| {
            let sample = |column: &'_ Column| {
                column.samples().get(round).or(column.samples().first()).cloned()
            };
            let samples: Vec<_> = columns.iter().map(sample).collect();
            let values: Vec<_> = columns
                .iter()
                .zip(&samples)
                .map(|(column, text)| column.value(text.as_deref()))
                .collect();
            // A type may take only some numbers or texts, so that made-up ones prove nothing.
            let mismatch =
                rule.key(&values).err().filter(|mismatch| *mismatch != Mismatch::Restricted)?;
            let shown: Vec<_> = samples.into_iter().flatten().collect();
            Some(misfit(rule, table, &format!("{mismatch}, as for ({})", shown.join(", "))))
        })
    })
}

/// A row is found by every spelling of a `citext`, and the log has only one.
fn problem_of_case(rule: &Rule, table: &str, columns: &[Column]) -> Option<String> {
    let ignores_case =
        |column: &Column| matches!(column, Column::Usable { ignores: Ignores::Case, .. });
    let (name, _) = rule.columns.iter().zip(columns).find(|(_, column)| ignores_case(column))?;
    let key = |spelling| {
        let values = columns.iter().map(|column| {
            column.value(if ignores_case(column) {
                Some(spelling)
            } else {
                column.samples().first().map(|it| &**it)
            })
        });
        rule.key(&values.collect::<Vec<_>>()).ok().flatten().map(|key| key.bytes)
    };
    (key("a@b.cd").is_none() || key("a@b.cd") != key("A@B.CD")).then(|| {
        format!("`{name}` of {table} ignores case, and `{}` does not; use a key type that lowers its text when it is made and when it is deserialized", rule.key_type)
    })
}

/// For the rules that take none of their table's first rows, if the role may read those.
pub(super) async fn problems_of_rows(
    connection: &mut Connection,
    catalog: &Catalog,
    rules: &[Rule],
) -> Result<Vec<String>, SourceError> {
    let mut problems = Vec::new();
    for (number, rule) in rules.iter().enumerate().filter(|(_, rule)| !rule.columns.is_empty()) {
        let names: Vec<_> =
            rule.columns.iter().map(|column| identifier(column)).collect::<Result<_, _>>()?;
        let table = catalog.table(number);
        let rows = match connection
            .query_nullable(&format!("SELECT {} FROM {table} LIMIT 100", names.join(", ")))
            .await
        {
            Err(SourceError::Refused(_)) => continue,
            rows => rows?,
        };
        let is_misfit = |row: &Vec<Option<String>>| {
            let values = catalog
                .columns(number)
                .iter()
                .zip(row)
                .map(|(column, text)| column.value(text.as_deref()));
            rule.key(&values.collect::<Vec<_>>()).is_err()
        };
        if !rows.is_empty() && rows.iter().all(is_misfit) {
            problems.push(misfit(rule, table, "the key's type takes none of the first rows"));
        }
    }
    Ok(problems)
}

fn misfit(rule: &Rule, table: &str, cause: &str) -> String {
    let Rule { columns, spec, key_type, .. } = rule;
    format!(
        "({}) of {table} does not parse as `{key_type}`, the key of `{}`: {cause}; list one column of the same type for each part of the key, in order",
        columns.join(", "),
        spec.name
    )
}
