use mtc_runtime::cached_read;
use mtc_ui_tests::User;

#[cached_read(USERS, key = ())]
pub const fn nobody() -> Option<User> {
    None
}

fn main() {}
