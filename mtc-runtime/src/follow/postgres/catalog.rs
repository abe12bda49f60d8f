//! The followed tables, as the server's catalog describes them. The log has no DDL, so this is read at each beat.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    connection::{Connection, identifier, literal},
    keys::Column,
};
use crate::follow::{Rule, source::SourceError};

const QUERY: &str = include_str!("catalog.sql");
const SCHEMAS: &str = "ARRAY(
    SELECT DISTINCT listed.oid FROM pg_publication_namespace AS listed
    JOIN pg_class AS member ON member.relnamespace = pnnspid
    WHERE pnpubid = p.oid AND member.oid = ANY (family.oids) ORDER BY 1)";

pub(super) struct Catalog {
    /// Quoted.
    publication: String,
    /// By rule: the table that it names, and then those below it.
    tables: Vec<Vec<Table>>,
    /// By rule.
    columns: Vec<Vec<Column>>,
    rules_by_oid: HashMap<u32, SmallVec<[usize; 2]>>,
}

/// A row of the query, which says what each field is.
#[derive(Clone, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a check of its own")]
struct Table {
    oids: String,
    /// Quoted, and empty if the table is missing.
    name: String,
    holds_rows: bool,
    is_logged: bool,
    has_identity: bool,
    /// `None` if there is no publication.
    publishes_all_operations: Option<bool>,
    is_published: bool,
    filtered: String,
    types: String,
    definition: String,
}

impl Catalog {
    /// Reads it, and readies the connection for [`read_again`](Self::read_again).
    pub async fn prepare(
        connection: &mut Connection,
        publication: &str,
        rules: &[Rule],
    ) -> Result<Self, SourceError> {
        let values: Vec<_> = rules.iter().enumerate().map(rule_row).collect::<Result<_, _>>()?;
        let schemas = if connection.server_version >= 150_000 { SCHEMAS } else { "'{}'::oid[]" };
        // No placeholder is looked for in text that the user gave.
        let (head, tail) = QUERY.split_once("{rules}").unwrap_or_default();
        let tail =
            tail.replace("{schemas}", schemas).replace("{publication}", &literal(publication)?);
        connection.run(&format!("PREPARE catalog AS {head}{}{tail}", values.join(", "))).await?;
        let tables = tables(connection, rules.len()).await?;
        Self::new(connection, identifier(publication)?, tables).await
    }

    /// `None` if nothing has changed.
    pub async fn read_again(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<Self>, SourceError> {
        let tables = tables(connection, self.tables.len()).await?;
        if tables == self.tables {
            return Ok(None);
        }
        Self::new(connection, self.publication.clone(), tables).await.map(Some)
    }

    async fn new(
        connection: &mut Connection,
        publication: String,
        tables: Vec<Vec<Table>>,
    ) -> Result<Self, SourceError> {
        let (mut columns, mut rules_by_oid) = (Vec::new(), HashMap::<_, SmallVec<_>>::default());
        for (rule, tables) in tables.iter().enumerate() {
            let mut own = Vec::new();
            for described in tables.iter().take(1).flat_map(|table| table.types.split_whitespace())
            {
                own.push(Column::new(connection, described).await?);
            }
            columns.push(own);
            for oid in tables
                .iter()
                .flat_map(|table| table.oids.split(' '))
                .filter_map(|oid| oid.parse().ok())
            {
                let rules = rules_by_oid.entry(oid).or_default();
                rules.extend((!rules.contains(&rule)).then_some(rule));
            }
        }
        Ok(Self { publication, tables, columns, rules_by_oid })
    }

    pub fn rules_of(&self, oid: u32) -> &[usize] {
        self.rules_by_oid.get(&oid).map_or(&[], |rules| rules)
    }

    pub fn columns(&self, rule: usize) -> &[Column] {
        &self.columns[rule]
    }

    /// Quoted.
    pub fn table(&self, rule: usize) -> &str {
        self.tables[rule].first().map_or("", |table| &table.name)
    }

    /// The rules whose tables are not as they are in `earlier`.
    pub fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = usize> + 'a {
        (0..self.tables.len()).filter(|rule| self.tables[*rule] != earlier.tables[*rule])
    }

    /// The publication's come last: updates of a published table fail unless it has a replica identity.
    pub fn problems(&self, rules: &[Rule]) -> Vec<String> {
        let mut problems = Vec::new();
        for (number, (rule, tables)) in rules.iter().zip(&self.tables).enumerate() {
            let name = self.table(number);
            if name.is_empty() {
                let table = &rule.table;
                problems.push(format!("there is no table `{table}` that the role can see; write its name as it is stored, without quotes, as `table` or `schema.table`"));
                continue;
            }
            let of_key = super::keys::problem(rule, name, &self.columns[number]);
            problems.extend(tables.iter().flat_map(|table| table.problems(rule, of_key.is_none())));
            problems.extend(of_key);
        }
        problems.extend(self.problems_of_publication());
        problems
    }

    fn problems_of_publication(&self) -> Vec<String> {
        let (publication, mut problems) = (&self.publication, Vec::new());
        let tables = || self.tables.iter().flatten().filter(|table| table.holds_rows);
        // A table's partitions and children are added along with it.
        let mut missing: Vec<_> = self
            .tables
            .iter()
            .filter_map(|tables| tables.iter().find(|it| it.holds_rows && !it.is_published))
            .map(|table| &*table.name)
            .collect();
        missing.sort_unstable();
        missing.dedup();
        let missing = missing.join(", ");
        match tables().next().map(|table| table.publishes_all_operations) {
            Some(None) => return vec![format!("there is no publication {publication}; run: CREATE PUBLICATION {publication} FOR TABLE {missing};")],
            Some(Some(false)) => problems.push(format!("the publication leaves out some kinds of change; run: ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate');")),
            _ => {}
        }
        if !missing.is_empty() {
            problems.push(format!("the publication lacks a table; run: ALTER PUBLICATION {publication} ADD TABLE {missing};"));
        }
        for table in tables().map(|table| &table.filtered).filter(|table| !table.is_empty()) {
            problems.push(format!("the publication has only some rows or columns of {table}; run: ALTER PUBLICATION {publication} DROP TABLE {table}; ALTER PUBLICATION {publication} ADD TABLE {table};"));
        }
        problems
    }
}

impl Table {
    fn problems(&self, rule: &Rule, has_columns: bool) -> Vec<String> {
        let (name, mut problems) = (&self.name, Vec::new());
        if !self.holds_rows {
            return vec![format!("{name} is not a table; follow the tables that it is made from")];
        }
        if !self.is_logged {
            problems.push(format!("{name} is not logged; run: ALTER TABLE {name} SET LOGGED;"));
        }
        if has_columns && !self.has_identity {
            let lack = if rule.columns.is_empty() {
                "has no replica identity".into()
            } else {
                format!("does not log the old values of ({})", rule.columns.join(", "))
            };
            problems.push(format!("{name} {lack}; run: ALTER TABLE {name} REPLICA IDENTITY FULL;"));
        }
        problems
    }
}

async fn tables(connection: &mut Connection, rules: usize) -> Result<Vec<Vec<Table>>, SourceError> {
    let mut tables = vec![Vec::new(); rules];
    for row in connection.query("EXECUTE catalog").await? {
        let [
            rule,
            oids,
            name,
            holds_rows,
            is_logged,
            has_identity,
            operations,
            is_published,
            filtered,
            types,
            definition,
        ] = row;
        let [holds_rows, is_logged, has_identity, is_published] =
            [holds_rows, is_logged, has_identity, is_published].map(|flag| flag == "t");
        let publishes_all_operations = (!operations.is_empty()).then(|| operations == "t");
        if let Some(own) = rule.parse().ok().and_then(|rule: usize| tables.get_mut(rule)) {
            own.push(Table {
                oids,
                name,
                holds_rows,
                is_logged,
                has_identity,
                publishes_all_operations,
                is_published,
                filtered,
                types,
                definition,
            });
        }
    }
    Ok(tables)
}

/// A name is a table's own, or else a schema's and a table's with a dot between them.
fn rule_row((number, rule): (usize, &Rule)) -> Result<String, SourceError> {
    let find = |table: &str, condition: &str| {
        let table = literal(table)?;
        Ok(format!(
            "(SELECT c.oid FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace WHERE relname = {table} AND {condition})"
        ))
    };
    let mut candidates = vec![find(&rule.table, "pg_table_is_visible(c.oid)")?];
    for (dot, _) in rule.table.match_indices('.') {
        candidates.push(find(
            &rule.table[dot + 1..],
            &format!("nspname = {}", literal(&rule.table[..dot])?),
        )?);
    }
    let columns: Vec<_> =
        rule.columns.iter().map(|column| literal(column)).collect::<Result<_, _>>()?;
    Ok(format!(
        "({number}, coalesce({}), ARRAY[{}]::text[])",
        candidates.join(", "),
        columns.join(", ")
    ))
}
