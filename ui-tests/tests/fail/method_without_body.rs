use mtc_runtime::cached_read;
use mtc_ui_tests::User;

pub trait Users {
    #[cached_read(USERS, key = id)]
    fn find(&self, id: i64) -> Option<User>;
}

fn main() {}
