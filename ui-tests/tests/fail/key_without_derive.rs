use mtc_runtime::Region;

pub struct OrderId(pub i64);

pub static ORDERS: Region<OrderId, String> = Region::new("order");

fn main() {}
