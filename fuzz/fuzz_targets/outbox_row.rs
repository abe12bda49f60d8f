#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| mtc_runtime::contract::decoders::outbox_row(bytes));
