//! Turns a method with attributes into one whose body calls the runtime.
//!
//! The first attribute on a method expands them all. That way the writes go out together, none waits
//! where it could be cancelled before the next is known, and a hit skips them along with the body.

mod checks;
mod context;
mod link;
mod not_found;
mod options;
mod read;
mod write;

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Block, Error, Expr, Ident, ItemFn, Meta, Result, Stmt, parse_quote, spanned::Spanned};

use crate::{
    args::{Args, Kind},
    method::{Form, Method, declared_output, nameable},
    validate,
};
use context::Context;
pub use context::borrow;

/// Stands in for the arguments of an attribute that an earlier one has expanded. The attribute
/// itself stays, or its import would count as unused.
const EXPANDED: &str = "__expanded";

pub fn attribute(kind: Kind, args: TokenStream, item: TokenStream) -> TokenStream {
    if args.to_string() == EXPANDED {
        return item;
    }
    let Ok(mut function) = syn::parse2::<ItemFn>(item.clone()) else {
        let problem = format!("put `#[{}]` on a function or method that has a body", kind.name());
        let error = Error::new(Span::call_site(), problem).into_compile_error();
        return quote!(#error #item);
    };
    let mut written = vec![(kind, args, Span::call_site())];
    written.extend(take_stacked(&mut function));
    // On error the method is emitted as it was, so that its callers raise none of their own.
    let error = rewrite(&mut function, written).err().map(Error::into_compile_error);
    quote!(#error #function)
}

fn take_stacked(function: &mut ItemFn) -> Vec<(Kind, TokenStream, Span)> {
    let expanded = Ident::new(EXPANDED, Span::call_site());
    let stacked = function.attrs.iter_mut().filter_map(|attribute| {
        let path = attribute.path().clone();
        let name = &path.segments.last()?.ident;
        let kind = Kind::ALL.into_iter().find(|kind| name == kind.name())?;
        let args = match std::mem::replace(&mut attribute.meta, parse_quote!(#path(#expanded))) {
            Meta::List(list) => list.tokens,
            _ => TokenStream::new(),
        };
        (args.to_string() != EXPANDED).then(|| (kind, args, path.span()))
    });
    stacked.collect()
}

fn rewrite(function: &mut ItemFn, written: Vec<(Kind, TokenStream, Span)>) -> Result<()> {
    let parsed = written.into_iter().map(|(kind, tokens, span)| Args::parse(kind, tokens, span));
    let mut attributes = parsed.collect::<Result<Vec<_>>>()?;
    let method = Method::of(function, attributes.iter().any(|args| args.kind == Kind::Batch));
    validate::check(function, &method, &attributes)?;

    let ahead = method.form == Form::AsyncBlock && function.block.stmts.len() > 1;
    let context = Context::new(&method, &attributes, ahead);
    let mut checks = context.check_fields(&attributes);
    checks.extend(context.find_transactions(&attributes));
    let mut early = context.link(&attributes);
    if let Some(renamed) = &method.renamed_self {
        for expression in attributes.iter_mut().flat_map(Args::expressions_mut) {
            *expression = syn::parse2(rename_self(expression.to_token_stream(), renamed))?;
        }
    }
    let declared = nameable(declared_output(&function.sig));
    let (reads, writes): (Vec<_>, Vec<_>) = attributes.iter().partition(|args| args.kind.reads());
    let read = reads.first().map(|args| read::Read::new(&context, args));
    let writes = (!writes.is_empty()).then(|| write::Writes::new(&context, &writes));

    let Some(place) = method.body(function) else { return Ok(()) };
    let mut body = place.to_token_stream();
    // In a future, the checks would make it borrow what they name. `#[async_trait]` has it own all that.
    if method.form != Form::AsyncTrait {
        early.extend(std::mem::take(&mut checks));
    }
    if let Form::Future { .. } = method.form {
        let (runtime, capture) = (&context.runtime, context.capture());
        body = quote!({ #runtime::call_once(#capture || -> #declared #body).await });
    }
    if let Some(writes) = writes {
        body = writes.around(&context, &body, &mut early);
    }
    if let Some(read) = read {
        body = read.around(&context, &body, &mut early);
    }
    let runtime = &context.runtime;
    let code = match method.form {
        Form::Future { boxed: true } => quote!(#runtime::Box::pin(async move #body)),
        Form::Future { boxed: false } => quote!(async move #body),
        _ => body,
    };
    *place =
        Block { brace_token: place.brace_token, stmts: vec![verbatim(checks), verbatim(code)] };
    function.block.stmts.insert(0, verbatim(early));
    if method.form == (Form::Future { boxed: false }) {
        // The body is one async block only now.
        function.attrs.push(parse_quote!(#[allow(clippy::manual_async_fn)]));
    }
    Ok(())
}

fn verbatim(code: TokenStream) -> Stmt {
    Stmt::Expr(Expr::Verbatim(code), None)
}

fn rename_self(tokens: TokenStream, renamed: &Ident) -> TokenStream {
    let mut tokens = tokens.into_iter().peekable();
    let mut output = TokenStream::new();
    while let Some(token) = tokens.next() {
        let starts_path =
            matches!(tokens.peek(), Some(TokenTree::Punct(next)) if next.as_char() == ':');
        output.extend([match token {
            TokenTree::Ident(ident) if ident == "self" && !starts_path => {
                Ident::new(&renamed.to_string(), renamed.span().located_at(ident.span())).into()
            }
            TokenTree::Group(group) => {
                let mut inner = Group::new(group.delimiter(), rename_self(group.stream(), renamed));
                inner.set_span(group.span());
                inner.into()
            }
            other => other,
        }]);
    }
    output
}
