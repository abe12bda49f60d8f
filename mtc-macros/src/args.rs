//! Parses what is written inside an attribute.

use proc_macro2::{Span, TokenStream};
use syn::{
    Error, Expr, Ident, Result, Token,
    ext::IdentExt,
    parenthesized,
    parse::{Parse, ParseStream, Parser},
    token::Paren,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Read,
    Update,
    Evict,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Read, Self::Update, Self::Evict];

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "cached_read",
            Self::Update => "cache_update",
            Self::Evict => "cache_evict",
        }
    }

    fn options(self) -> &'static [&'static str] {
        match self {
            Self::Read => &["key", "skip", "when", "ttl", "version", "cache"],
            Self::Update => &["key", "value", "version", "ttl", "when", "new_row", "cache"],
            Self::Evict => &["key", "version", "when", "new_row", "cache"],
        }
    }
}

pub struct Args {
    pub kind: Kind,
    pub region: Expr,
    pub key: Expr,
    pub options: Options,
}

#[derive(Default)]
pub struct Options {
    pub value: Option<Expr>,
    pub version: Option<Expr>,
    pub ttl: Option<Expr>,
    pub when: Option<Expr>,
    pub cache: Option<Expr>,
    pub skip: Vec<Ident>,
    pub new_row: Option<Ident>,
}

impl Args {
    /// `attribute` is where to point if there are no tokens to point at.
    pub fn parse(kind: Kind, tokens: TokenStream, attribute: Span) -> Result<Self> {
        (|input: ParseStream| Self::parse_list(kind, input, attribute)).parse2(tokens)
    }

    fn parse_list(kind: Kind, input: ParseStream, attribute: Span) -> Result<Self> {
        if input.is_empty() || (input.peek(Ident::peek_any) && input.peek2(Token![=])) {
            let at = if input.is_empty() { attribute } else { input.span() };
            let fix = format!("name the region first: `#[{}(REGION, key = ..)]`", kind.name());
            return Err(Error::new(at, fix));
        }
        let region: Expr = input.parse()?;
        let (mut key, mut options, mut seen) = (None, Options::default(), Vec::new());
        while !input.is_empty() {
            input.parse::<Token![,]>().map_err(|error| {
                Error::new(error.span(), "separate the attribute's options with commas")
            })?;
            if input.is_empty() {
                break;
            }
            let name = option_name(kind, input, &mut seen)?;
            let place = match name.to_string().as_str() {
                "skip" => {
                    options.skip = names(&name, input)?;
                    continue;
                }
                "new_row" => {
                    options.new_row = Some(flag(name, input)?);
                    continue;
                }
                "key" => &mut key,
                "value" => &mut options.value,
                "version" => &mut options.version,
                "ttl" => &mut options.ttl,
                "when" => &mut options.when,
                _ => &mut options.cache,
            };
            *place = Some(expression(&name, input)?);
        }
        let no_key = "add `key = ..` after the region; for a region of one entry, `key = ()`";
        let key = key.ok_or_else(|| Error::new_spanned(&region, no_key))?;
        Ok(Self { kind, region, key, options })
    }

    /// Every expression that may use `ret`.
    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let Options { value, version, ttl, when, .. } = &self.options;
        [value, version, ttl, when].into_iter().flatten().chain([&self.key])
    }

    pub fn all_expressions_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let Options { value, version, ttl, when, cache, .. } = &mut self.options;
        let given = [value, version, ttl, when, cache].into_iter().flatten();
        given.chain([&mut self.key, &mut self.region])
    }
}

fn option_name(kind: Kind, input: ParseStream, seen: &mut Vec<Ident>) -> Result<Ident> {
    let known = kind.options().iter().map(|option| format!("`{option}`")).collect::<Vec<_>>();
    let takes = format!("`{}` takes {}", kind.name(), known.join(", "));
    let name = Ident::parse_any(input)
        .map_err(|error| Error::new(error.span(), format!("expected an option; {takes}")))?;
    if !kind.options().iter().any(|option| name == option) {
        return Err(Error::new(name.span(), format!("unknown option `{name}`; {takes}")));
    }
    if seen.contains(&name) {
        return Err(Error::new(name.span(), format!("`{name}` is given twice; remove one")));
    }
    seen.push(name.clone());
    Ok(name)
}

fn expression(name: &Ident, input: ParseStream) -> Result<Expr> {
    if input.parse::<Token![=]>().is_err() || input.is_empty() || input.peek(Token![,]) {
        return Err(Error::new(name.span(), format!("give an expression: `{name} = ..`")));
    }
    input.parse()
}

fn names(name: &Ident, input: ParseStream) -> Result<Vec<Ident>> {
    let fix = |at| Error::new(at, format!("list arguments by name: `{name}(a, b)`"));
    if !input.peek(Paren) {
        return Err(fix(name.span()));
    }
    let list;
    parenthesized!(list in input);
    let names =
        list.parse_terminated(Ident::parse, Token![,]).map_err(|error| fix(error.span()))?;
    Ok(names.into_iter().collect())
}

fn flag(name: Ident, input: ParseStream) -> Result<Ident> {
    if input.is_empty() || input.peek(Token![,]) {
        return Ok(name);
    }
    Err(Error::new(name.span(), format!("`{name}` takes no value; write just `{name}`")))
}
