//! `#[cache_update]` and `#[cache_evict]`

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Expr, Ident};

use super::context::{Context, Statements, borrow, borrow_at, local};
use crate::args::{Args, Kind};

pub fn expand(
    context: &Context,
    all: &[&Args],
    body: &TokenStream,
    early: &mut TokenStream,
) -> TokenStream {
    let runtime = &context.runtime;
    let [outcome, step, ending] = ["outcome", "step", "ending"].map(local);
    let writes: Vec<_> = (0..all.len()).map(|index| local(&format!("write_{index}"))).collect();
    let (mut setup, mut afterwards) = (TokenStream::new(), TokenStream::new());
    for (args, write) in all.iter().zip(&writes) {
        let Statements { before, after } = one(context, args, write);
        if context.ahead { &mut *early } else { &mut setup }.extend(before);
        afterwards.extend(after);
    }
    let begin = writes.iter().map(|write| context.wait(&quote!(#write.begin())));
    let body = context.deferred(body);
    let run = if context.method.is_blocking() {
        let timing = borrow_at(
            &context.method.output,
            &quote!((&&#runtime::probe::Probe(&#outcome)).timing()),
        );
        afterwards.extend(quote!(#runtime::probe::done(#timing);));
        quote!(#runtime::body_blocking(#body))
    } else {
        quote!(#runtime::body(#body).await)
    };
    let finish =
        context.or_return(&quote!(#runtime::finish(&#ending, #outcome, || [#(#writes.end()),*])));
    let deliver = context.wait(&quote!(#step));
    quote!({
        #setup
        #(#begin;)*
        let #step = {
            let #outcome = #run;
            {
                use #runtime::probe::cases::*;
                #afterwards
                let #ending = (&&#runtime::probe::Probe(&#outcome)).ending();
                #finish
            }
        };
        #deliver
    })
}

fn one(context: &Context, args: &Args, write: &Ident) -> Statements {
    let runtime = &context.runtime;
    let [outcome, returned] = ["outcome", "returned"].map(local);
    let versioned = args.options.version.is_some();
    let plan = match args.kind {
        Kind::Update => quote!(Update { versioned: #versioned }),
        _ if versioned => quote!(Delete),
        _ => quote!(Invalidate),
    };
    let mut statements = context.options(args, &quote!(#write.options));
    key(context, &args.key, write, &mut statements);
    if let Some(value) = &args.options.value {
        let borrowed = borrow(value);
        context.place(&mut statements, value, &quote!(#write.value(#borrowed);));
    }
    let Statements { before, after } = statements;
    let region = borrow(&args.region);
    let cache = args.options.cache.iter().map(borrow);
    let new_row = args.options.new_row.as_ref().map(|_| quote!(#write.new_row();));
    let (ret, counted) = if args.kind == Kind::Update && args.options.value.is_none() {
        let outcome = borrow_at(&context.method.output, &quote!(#outcome));
        (quote!(#write.returned(#outcome)), None)
    } else {
        let counted = quote!(#write.wrote((&&#runtime::probe::Probe(#returned)).wrote()););
        (quote!((&&&#runtime::probe::Probe(&#outcome)).ret()), Some(counted))
    };
    Statements {
        before: quote! {
            let mut #write = #runtime::Write::new(#runtime::region(#region), #runtime::Plan::#plan);
            #(#write.cache(#cache);)*
            #new_row
            #before
        },
        after: quote!(if let #runtime::Option::Some(#returned) = #ret { #counted #after }),
    }
}

/// In a tuple that uses `ret`, the parts that do not are copied before the body can move them.
fn key(context: &Context, key: &Expr, write: &Ident, statements: &mut Statements) {
    let runtime = &context.runtime;
    let statement = match key {
        Expr::Tuple(tuple) if context.method.ret_in(key).is_some() => {
            let parts = tuple.elems.iter().enumerate().map(|(index, part)| {
                let borrowed = borrow(part);
                let owned = quote!(#runtime::owned_key(#borrowed));
                if context.method.ret_in(part).is_some() {
                    return owned;
                }
                let copy = Ident::new(&format!("{write}_key_{index}"), write.span());
                statements.before.extend(quote!(let #copy = #owned;));
                quote!(#copy)
            });
            let parts: Vec<_> = parts.collect();
            quote!(#write.owned_key((#(#parts,)*));)
        }
        _ => {
            let borrowed = borrow(key);
            quote!(#write.key(#borrowed);)
        }
    };
    context.place(statements, key, &statement);
}
