//! After a change to a message, or to the compiler: `TRYBUILD=overwrite cargo test -p mtc-ui-tests`.

use std::fs;

#[test]
fn cases() {
    let cases = trybuild::TestCases::new();
    cases.pass("tests/pass/*.rs");
    cases.compile_fail("tests/fail/*.rs");
}

#[test]
fn each_mistake_is_one_error_in_the_users_file() {
    let files = fs::read_dir("tests/fail").unwrap().map(|file| file.unwrap().path());
    let snapshots: Vec<_> = files.filter(|path| path.extension().unwrap() == "stderr").collect();
    assert!(snapshots.len() >= 25);
    for path in snapshots {
        let text = fs::read_to_string(&path).unwrap();
        let errors: Vec<_> =
            text.lines().enumerate().filter(|line| line.1.starts_with("error")).collect();
        assert_eq!(errors.len(), 1, "{}", path.display());
        let place = text.lines().nth(errors[0].0 + 1).unwrap();
        assert!(place.contains("--> tests/fail/"), "{}: {place}", path.display());
    }
}
