//! The rules that types cannot enforce, one function each.

use syn::{Error, Expr, ExprLit, Ident, ItemFn, Lit, Result};

use crate::{
    args::{Args, Kind},
    mentions::{mention, plain},
    method::Method,
};

pub fn check(function: &ItemFn, method: &Method, attributes: &[Args]) -> Result<()> {
    check_not_const(function)?;
    check_one_read(attributes)?;
    for args in attributes {
        check_key_is_not_quoted(method, args)?;
        check_ret_is_known(method, args)?;
        check_new_row(method, args)?;
        if args.kind == Kind::Read {
            check_skipped(method, args)?;
            check_no_argument_is_dropped(method, args)?;
        }
    }
    Ok(())
}

fn check_not_const(function: &ItemFn) -> Result<()> {
    let problem = "a cached method cannot be `const`; remove `const`";
    function.sig.constness.map_or(Ok(()), |token| Err(Error::new(token.span, problem)))
}

fn check_one_read(attributes: &[Args]) -> Result<()> {
    let second = attributes.iter().filter(|args| args.kind == Kind::Read).nth(1);
    let problem = "a method answers from one region only; remove one `cached_read`";
    second.map_or(Ok(()), |args| Err(Error::new_spanned(&args.region, problem)))
}

/// Other frameworks take keys as templates. Here one would be a constant, and evict nothing.
fn check_key_is_not_quoted(method: &Method, args: &Args) -> Result<()> {
    let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = &args.key else { return Ok(()) };
    let value = text.value();
    let quoted = method.arguments.iter().map(plain).find(|name| {
        value == *name
            || value.contains(&format!("#{name}"))
            || value.contains(&format!("{{{name}"))
    });
    quoted.map_or(Ok(()), |name| {
        let problem =
            format!("this is the same key for every call; write `key = {name}`, unquoted");
        Err(Error::new(text.span(), problem))
    })
}

fn check_ret_is_known(method: &Method, args: &Args) -> Result<()> {
    let key = (args.kind == Kind::Read).then_some(&args.key);
    let early = [
        ("the region", Some(&args.region)),
        ("`cache`", args.options.cache.as_ref()),
        ("a read's `key`", key),
    ];
    for (what, expression) in early {
        if let Some(ret) = expression.and_then(|expression| method.ret_in(expression)) {
            let problem =
                format!("{what} is needed before the body runs; use the arguments, not `ret`");
            return Err(Error::new(ret.span(), problem));
        }
    }
    Ok(())
}

fn check_new_row(method: &Method, args: &Args) -> Result<()> {
    let needless = args.options.new_row.as_ref().filter(|_| method.ret_in(&args.key).is_none());
    let problem = "`new_row` matters only where `key` uses `ret`; remove it";
    needless.map_or(Ok(()), |flag| Err(Error::new(flag.span(), problem)))
}

fn check_skipped(method: &Method, args: &Args) -> Result<()> {
    for skipped in &args.options.skip {
        let problem = if !is_among(skipped, &method.arguments) {
            "is not an argument of this method"
        } else if mention(&args.key, &plain(skipped)).is_some() {
            "is part of the key"
        } else {
            continue;
        };
        return Err(Error::new(
            skipped.span(),
            format!("`{skipped}` {problem}; remove it from `skip`"),
        ));
    }
    Ok(())
}

fn check_no_argument_is_dropped(method: &Method, args: &Args) -> Result<()> {
    let dropped = method.arguments.iter().filter(|argument| {
        mention(&args.key, &plain(argument)).is_none() && !is_among(argument, &args.options.skip)
    });
    let errors = dropped.map(|name| {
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

fn is_among(name: &Ident, names: &[Ident]) -> bool {
    names.iter().any(|other| plain(other) == plain(name))
}
