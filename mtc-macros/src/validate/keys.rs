//! What an attribute's keys have to be.

use syn::{Error, Expr, ExprLit, Lit, Result, Type};

use super::{is_among, refuse};
use crate::{
    args::{Args, Kind, Options},
    arguments::{Argument, bare},
    mentions::{mention, plain},
    method::Method,
};

pub fn check(method: &Method, args: &Args, all: &[Args]) -> Result<()> {
    check_has_key(args)?;
    check_key_is_not_quoted(method, args)?;
    match args.kind {
        Kind::Read => {}
        Kind::Batch => check_batch(method, args)?,
        Kind::Update | Kind::Evict => return check_write(method, args),
    }
    check_skipped(args)?;
    check_no_argument_is_dropped(method, args, all)
}

fn check_has_key(args: &Args) -> Result<()> {
    let Options { key, keys, all, .. } = &args.options;
    let (has_key, fix) = match args.kind {
        Kind::Batch => {
            (keys.is_some(), "add `keys = ..` after the region, naming the argument with the ids")
        }
        Kind::Evict => (
            key.is_some() || keys.is_some() || all.is_some(),
            "add `key = ..`, `keys = ..` or `all` after the region",
        ),
        _ => (
            key.is_some(),
            "add `key = ..` after the region; for a region of one entry, `key = ()`",
        ),
    };
    refuse((!has_key).then_some(&args.region), fix)
}

/// Other frameworks take keys as templates. Here one would be a constant, and evict nothing.
fn check_key_is_not_quoted(method: &Method, args: &Args) -> Result<()> {
    let Some(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) = &args.options.key else {
        return Ok(());
    };
    let value = text.value();
    let quoted = method.arguments.iter().map(|argument| plain(&argument.name)).find(|name| {
        value == *name
            || value.contains(&format!("#{name}"))
            || value.contains(&format!("{{{name}"))
    });
    quoted.map_or(Ok(()), |name| {
        refuse(
            Some(text),
            format!("this is the same key for every call; write `key = {name}`, unquoted"),
        )
    })
}

fn check_write(method: &Method, args: &Args) -> Result<()> {
    let Options { key, version, new_row, .. } = &args.options;
    let uses_ret = args.keys().any(|key| method.ret_in(key).is_some());
    refuse(
        new_row.as_ref().filter(|_| !uses_ret),
        "`new_row` matters only where `key` uses `ret`; remove it",
    )?;
    let several = key.is_none() || args.is_tag;
    refuse(
        new_row.as_ref().filter(|_| several),
        "`new_row` is for the new row's own key, and these entries may exist; remove it",
    )?;
    refuse(
        version.as_ref().filter(|_| several),
        "a version belongs to one row; use it with `key`, or remove it",
    )
}

fn check_batch(method: &Method, args: &Args) -> Result<()> {
    let Options { key, keys, row_key, .. } = &args.options;
    let declared = keys.as_ref().and_then(|keys| method.named_argument(keys)?.declared.as_ref());
    let problem =
        "the body gets the missing ids in this argument's place, so `keys` has to be just its name";
    refuse(keys.as_ref().filter(|_| declared.is_none()), problem)?;
    let opaque = declared.filter(|declared| {
        let owned = if let Type::Reference(reference) = bare(declared) {
            &reference.elem
        } else {
            *declared
        };
        matches!(bare(owned), Type::ImplTrait(_) | Type::Array(_))
    });
    refuse(opaque, "the cache has to make a shorter one of these; take a slice, a `Vec` or a set")?;
    let is_mapping =
        |key: &&Expr| matches!(key, Expr::Closure(closure) if closure.inputs.len() == 1);
    refuse(
        key.as_ref().filter(|key| !is_mapping(key)),
        "a batch's `key` maps each id to its key: `key = |id| (tenant, id)`",
    )?;
    let constant = row_key.as_ref().filter(|row_key| method.ret_in(row_key).is_none());
    refuse(
        constant,
        "`row_key` tells each returned row's key, so it has to use `ret`: `row_key = ret.id`",
    )
}

fn in_key(args: &Args, name: &syn::Ident) -> bool {
    args.keys().any(|key| mention(key, &plain(name)).is_some())
}

fn check_skipped(args: &Args) -> Result<()> {
    let used = args.options.skip.iter().find(|skipped| in_key(args, skipped));
    used.map_or(Ok(()), |name| {
        refuse(used, format!("`{name}` is part of the key; remove it from `skip`"))
    })
}

fn check_no_argument_is_dropped(method: &Method, args: &Args, all: &[Args]) -> Result<()> {
    let accounted = |argument: &Argument| {
        let name = &argument.name;
        let declared = |args: &Args| {
            is_among(name, &args.options.transactional) || is_among(name, &args.options.autocommit)
        };
        argument.is_self()
            || in_key(args, name)
            || args
                .options
                .min_version
                .as_ref()
                .and_then(|least| method.named_argument(least))
                .is_some_and(|least| least.is(name))
            || is_among(name, &args.options.skip)
            || all.iter().any(declared)
    };
    let errors = method.arguments.iter().filter(|argument| !accounted(argument)).map(|Argument { name, .. }| {
        let problem = format!(
            "`{name}` is not part of the key, so calls that differ in it would share an answer; \
             use it in `key`, or add `skip({name})` if it cannot change the answer"
        );
        Error::new(name.span(), problem)
    });
    let all = errors.reduce(|mut all, error| {
        all.combine(error);
        all
    });
    all.map_or(Ok(()), Err)
}
