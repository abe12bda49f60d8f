use mtc_runtime::{Region, cached_read};

#[derive(Clone)]
pub struct Order;

static ORDERS: Region<i64, Order> = Region::new("order");

#[cached_read(ORDERS, key = id)]
pub async fn find(id: i64) -> Option<Order> {
    (id > 0).then_some(Order)
}

fn main() {}
