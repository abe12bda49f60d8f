//! `#[cached_read]` and `#[cached_batch]`

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{Expr, Lifetime, Type};

use super::{
    context::{Context, borrow, local},
    not_found,
    options::{Statements, with_ret},
};
use crate::{
    args::{Args, Kind},
    arguments::bare,
};

pub struct Read<'a> {
    args: &'a Args,
    options: Statements,
}

/// What differs between a read of one key and of many.
struct Steps {
    /// Makes `local("step")`.
    start: TokenStream,
    before_body: TokenStream,
    finish: TokenStream,
}

impl<'a> Read<'a> {
    pub fn new(context: &Context, args: &'a Args) -> Self {
        let [options, step] = ["options", "step"].map(local);
        for expression in args.options.not_found.iter().chain(&args.options.row_key) {
            context.note_use_after_body(expression);
        }
        let mut statements = context.options(args);
        // In a transaction it may see rows that are not committed, and has to see them.
        let transactional = local("transactional");
        statements.first.extend(quote!(if #transactional { #options.when(false); }));
        let mut options =
            statements.on(&quote!(&mut #options), &quote!(&mut #step.options), &quote!(#options));
        options.before.extend(context.lend_measure(&local("region")));
        Self { args, options }
    }

    pub fn around(
        self,
        context: &Context,
        body: &TokenStream,
        early: &mut TokenStream,
    ) -> TokenStream {
        let (runtime, args) = (&context.runtime, self.args);
        let [region, options, step, outcome, returned] =
            ["region", "options", "step", "outcome", "returned"].map(local);
        let Statements { first, before, after } = self.options;
        let named_region = borrow(&args.region);
        let mut setup = quote! {
            let #region = #runtime::region(#named_region);
            #[allow(unused_mut)]
            let mut #options = #runtime::Options::new();
            #first
        };
        let (mut key, mut cache) =
            (args.options.key.as_ref().map(borrow), args.options.cache.as_ref().map(borrow));
        if context.ahead {
            let [owned_key, owned_cache] = ["key", "cache"].map(local);
            setup.extend(quote!(let #owned_key = #runtime::key_in(#region, #key);));
            key = Some(quote!(&#owned_key));
            if let Some(cache) = &mut cache {
                setup.extend(quote!(let #owned_cache = #runtime::Cache::clone(#cache);));
                *cache = quote!(&#owned_cache);
            }
            early.extend(std::mem::take(&mut setup));
        }
        let cache =
            cache.map_or(quote!(#runtime::Option::None), |cache| quote!(#runtime::named(#cache)));

        let label = Lifetime::new("'__mtc_read", Span::mixed_site());
        let exit = quote!(break #label);
        let with_ret = quote!(|#returned, #options| { #after });
        let loader = context.deferred(body);
        let (resolve, mut run) = if context.method.is_blocking() {
            (
                quote!(#step.resolve_blocking()),
                quote!(#runtime::Option::Some(#step.load_blocking(#loader))),
            )
        } else {
            (quote!(#step.resolve().await), quote!(#step.load(#loader).await))
        };
        let declared = &context.method.output;
        let mut output = quote!(#declared);
        if let Some(error) = &args.options.not_found {
            (output, run) = (
                quote!(#runtime::not_found::Optional<#declared>),
                not_found::into_none(context, error, &run),
            );
        }
        let Steps { start, before_body, finish } = if args.kind == Kind::Batch {
            batch(context, args, &cache, &with_ret)
        } else {
            let from_l1 =
                quote!(#runtime::read::<_, _, #output, _>(#region, #cache, #key, &mut #options));
            let start = context.or_exit(&exit, &from_l1);
            Steps {
                start,
                before_body: quote!(),
                finish: quote!(#step.finish(#outcome, #with_ret)),
            }
        };
        let (resolve, finish) = (context.or_exit(&exit, &resolve), context.or_exit(&exit, &finish));
        let store = context.wait(&quote!(#step.store()));
        let load = quote! {
            let #step = {
                #before_body
                let #outcome = #run;
                #finish
            };
            #store
        };
        let rest = if args.options.background.is_some() {
            let inner = quote!(move |mut #step| async move { #label: { #load } });
            quote!(#step.in_background(#inner).await)
        } else {
            quote! {
                #[allow(unused_mut)]
                let mut #step = #resolve;
                #load
            }
        };
        let read = quote!(#label: {
            #setup
            #[allow(unused_mut)]
            let mut #step = #start;
            #before
            #rest
        });
        let read = args
            .options
            .not_found
            .as_ref()
            .map_or(read.clone(), |error| not_found::from_none(context, error, &read));
        quote!({ #read })
    }
}

fn batch(
    context: &Context,
    args: &Args,
    cache: &TokenStream,
    options_of_row: &TokenStream,
) -> Steps {
    let (runtime, output) = (&context.runtime, &context.method.output);
    let [region, options, step, outcome, returned, id, missing] =
        ["region", "options", "step", "outcome", "returned", "id", "missing"].map(local);
    let keys = &args.options.keys;
    let ask = if let Some(Expr::Closure(mapping)) = &args.options.key {
        let (pattern, key) = (&mapping.inputs, borrow(&mapping.body));
        quote!({ let #pattern = #id; #step.ask(#key); })
    } else {
        let key = super::context::borrow_at(keys, &quote!(*#id));
        quote!(#step.ask(#key))
    };
    let (rows, finish) = match &args.options.row_key {
        None => (quote!(#runtime::Keyed), quote!(#step.finish(#outcome, #options_of_row))),
        Some(row_key) => {
            let borrowed = borrow(row_key);
            let key = quote!(#runtime::Option::Some(#runtime::key_in(#region, #borrowed)));
            let key = with_ret(context.method.ret_in(row_key).as_ref(), &key);
            (quote!(()), quote!(#step.finish_listed(#outcome, |#returned| #key, #options_of_row)))
        }
    };
    let start = quote!({
        let mut #step = #runtime::batch::<_, _, #output, #rows>(#region, #cache, #options);
        for #id in #keys.iter() { #ask }
        #step
    });

    let argument = keys.as_ref().and_then(|keys| context.method.named_argument(keys));
    let (collection, lent) =
        match argument.and_then(|argument| argument.declared.as_ref()).map(bare) {
            Some(Type::Reference(reference)) => {
                let mutability = &reference.mutability;
                match bare(&reference.elem) {
                    Type::Slice(_) => (quote!(#runtime::Vec<_>), quote!(&#mutability #missing[..])),
                    owned => (quote!(#owned), quote!(&#mutability #missing)),
                }
            }
            owned => (quote!(#owned), quote!(#missing)),
        };
    let name = argument.map(|argument| &argument.name);
    let consumed =
        argument.filter(|argument| !argument.is_reference).map(|_| quote!(#runtime::drop(#keys);));
    let before_body = quote! {
        #[allow(unused_mut)]
        let mut #missing: #collection = #step.missing(#keys.iter());
        #consumed
        #[allow(unused_mut)]
        let mut #name = #lent;
    };
    Steps { start, before_body, finish }
}
