//! The routes. All that they know of the cache is the scope around each transaction.

use axum::{
    Json, Router,
    extract::{FromRequestParts, Path, Query, State},
    http::{Method, StatusCode, header::AUTHORIZATION, request::Parts},
    response::{IntoResponse, Response},
    routing::{delete, get, post, put},
};
use mtc_runtime::{committed, transaction};
use serde::Deserialize;
use sqlx::{AnyPool, error::ErrorKind};

use crate::{
    articles::{self, Article, Page},
    follows::{self, Feed},
    tokens,
    users::{self, Email, User},
};

/// The API. It uses the installed cache, or that of the scope that it is called in.
pub fn router(db: AnyPool) -> Router {
    Router::new()
        .route("/users", get(search_users).post(create_user))
        .route("/users/{id}", get(user).put(update_user).delete(delete_user))
        .route("/users/{id}/tokens", post(issue_token).delete(revoke_tokens))
        .route("/users/{id}/articles", get(articles_by))
        .route("/articles", get(recent_articles).post(publish))
        .route("/articles/{slug}", get(article).put(edit).delete(retract))
        .route("/me", get(me))
        .route("/me/token", delete(log_out))
        .route("/me/feed", get(feed))
        .route("/me/follows/{id}", put(follow).delete(follow))
        .with_state(db)
}

struct Refusal(StatusCode);

type Reply<T> = Result<Json<T>, Refusal>;
type Db = State<AnyPool>;

const NOT_FOUND: Refusal = Refusal(StatusCode::NOT_FOUND);

impl From<sqlx::Error> for Refusal {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error().map(sqlx::error::DatabaseError::kind) {
            Some(ErrorKind::UniqueViolation) => Self(StatusCode::CONFLICT),
            Some(ErrorKind::ForeignKeyViolation) => NOT_FOUND,
            _ if matches!(error, sqlx::Error::RowNotFound) => NOT_FOUND,
            _ => {
                tracing::error!("{error}");
                Self(StatusCode::INTERNAL_SERVER_ERROR)
            }
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}

/// The user behind a request's bearer token.
struct Caller {
    id: i64,
    token: String,
}

impl FromRequestParts<AnyPool> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, db: &AnyPool) -> Result<Self, Refusal> {
        let unknown = || Refusal(StatusCode::UNAUTHORIZED);
        let header = request.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok());
        let token = header.and_then(|header| header.strip_prefix("Bearer ")).ok_or_else(unknown)?;
        let session = tokens::find(db, token).await?.ok_or_else(unknown)?;
        Ok(Self { id: session.user_id, token: token.to_owned() })
    }
}

#[derive(Deserialize)]
struct Profile {
    email: Email,
    name: String,
}

#[derive(Deserialize)]
struct Draft {
    slug: String,
    title: String,
}

#[derive(Deserialize)]
struct Paging {
    #[serde(default)]
    page: u16,
}

/// `?email=ada@example.org` or `?ids=1,2,3`
#[derive(Deserialize)]
struct Search {
    email: Option<Email>,
    #[serde(default)]
    ids: String,
}

async fn search_users(State(db): Db, Query(search): Query<Search>) -> Reply<Vec<User>> {
    if let Some(email) = search.email {
        return Ok(Json(users::find_by_email(&db, &email).await?.into_iter().collect()));
    }
    let ids: Result<Vec<i64>, _> = search.ids.split_terminator(',').map(str::parse).collect();
    let ids = ids.ok().filter(|ids| ids.len() <= 1000).ok_or(Refusal(StatusCode::BAD_REQUEST))?;
    Ok(Json(users::find_many(&db, &ids).await?))
}

async fn create_user(State(db): Db, Json(profile): Json<Profile>) -> Reply<User> {
    Ok(Json(users::create(&db, &profile.email, &profile.name).await?))
}

async fn user(State(db): Db, Path(id): Path<i64>) -> Reply<User> {
    users::find(&db, id).await?.map(Json).ok_or(NOT_FOUND)
}

async fn update_user(
    State(db): Db,
    Path(id): Path<i64>,
    Json(profile): Json<Profile>,
) -> Reply<User> {
    users::update(&db, id, &profile.email, &profile.name).await?.map(Json).ok_or(NOT_FOUND)
}

async fn delete_user(State(db): Db, Path(id): Path<i64>) -> Reply<()> {
    transaction(async {
        let mut tx = db.begin().await?;
        tokens::revoke_all(&mut *tx, id).await?;
        follows::delete_all(&mut tx, id).await?;
        articles::delete_all(&mut tx, id).await?;
        users::delete(&mut tx, id).await?.ok_or(NOT_FOUND)?;
        Ok(Json(committed(tx.commit().await)?))
    })
    .await
}

async fn issue_token(State(db): Db, Path(id): Path<i64>) -> Reply<String> {
    let token = uuid::Uuid::new_v4().to_string();
    tokens::issue(&db, id, &token).await?;
    Ok(Json(token))
}

async fn revoke_tokens(State(db): Db, Path(id): Path<i64>) -> Reply<()> {
    Ok(Json(tokens::revoke_all(&db, id).await?))
}

async fn me(db: Db, caller: Caller) -> Reply<User> {
    user(db, Path(caller.id)).await
}

async fn log_out(State(db): Db, caller: Caller) -> Reply<()> {
    Ok(Json(tokens::revoke(&db, &caller.token).await?))
}

async fn article(State(db): Db, Path(slug): Path<String>) -> Reply<Article> {
    Ok(Json(articles::get(&db, &slug).await?))
}

async fn articles_by(
    State(db): Db,
    Path(id): Path<i64>,
    Query(paging): Query<Paging>,
) -> Reply<Page> {
    Ok(Json(articles::by_author(&db, id, paging.page).await?))
}

async fn recent_articles(State(db): Db, Query(paging): Query<Paging>) -> Reply<Page> {
    Ok(Json(articles::recent(&db, paging.page).await?))
}

/// A slug that is taken rolls back the author's count, which no node then ever shows.
async fn publish(State(db): Db, caller: Caller, Json(draft): Json<Draft>) -> Reply<Article> {
    transaction(async {
        let mut tx = db.begin().await?;
        users::count_articles(&mut tx, caller.id, 1).await?;
        let article = articles::create(&mut tx, caller.id, &draft.slug, &draft.title).await?;
        committed(tx.commit().await)?;
        Ok(Json(article))
    })
    .await
}

async fn edit(
    State(db): Db,
    caller: Caller,
    Path(slug): Path<String>,
    Json(draft): Json<Draft>,
) -> Reply<Article> {
    Ok(Json(articles::update(&db, caller.id, &slug, &draft.slug, &draft.title).await?))
}

/// Answers whether there was such an article.
async fn retract(State(db): Db, caller: Caller, Path(slug): Path<String>) -> Reply<bool> {
    transaction(async {
        let mut tx = db.begin().await?;
        users::count_articles(&mut tx, caller.id, -1).await?;
        let found = articles::delete(&mut tx, caller.id, &slug).await?;
        if found { committed(tx.commit().await) } else { tx.rollback().await }?;
        Ok(Json(found))
    })
    .await
}

async fn feed(State(db): Db, caller: Caller, Query(paging): Query<Paging>) -> Reply<Feed> {
    Ok(Json(follows::feed(&db, caller.id, paging.page).await?))
}

async fn follow(State(db): Db, method: Method, caller: Caller, Path(id): Path<i64>) -> Reply<()> {
    Ok(Json(follows::set(&db, caller.id, id, method == Method::PUT).await?))
}
