use mtc_runtime::cached_read;
use mtc_ui_tests::User;

pub struct Repo(i64);

impl Repo {
    #[cached_read(USERS, key = id)]
    pub fn find(&self, id: i64) -> impl Future<Output = Option<User>> + 'static {
        let row = User::find(id + self.0);
        async move { row }
    }
}

fn main() {}
