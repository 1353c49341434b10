//! `/api/users`, `/api/permissions` and `/api/whoami`

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::Reply;
use super::call::{Call, created, done, found};
use super::failure::Failure;
use super::form::Form;
use crate::access::{Algorithm, Password, Permissions, User, check_name};
use crate::engine::{Engine, HostKey};

const ALGORITHMS: [(Algorithm, &str); 3] = [
    (Algorithm::Sha256, "rabbit_password_hashing_sha256"),
    (Algorithm::Sha512, "rabbit_password_hashing_sha512"),
    (Algorithm::Argon2id, "ackord_password_hashing_argon2id"),
];

pub fn user_json(name: &str, User { password, tags }: &User) -> Value {
    let algorithm = ALGORITHMS.iter().find(|(algorithm, _)| *algorithm == password.algorithm());
    json!({
        "name": name,
        "password_hash": BASE64_STANDARD.encode(password.hash()),
        "hashing_algorithm": algorithm.map(|(_, name)| name),
        "tags": tags,
        "limits": {},
    })
}

fn parse_hash(hash: &str, form: &Form) -> Result<Password, Failure> {
    let name = form.optional_text("hashing_algorithm")?.filter(|_| !hash.is_empty()).unwrap_or(ALGORITHMS[0].1);
    // Some tools give only the end of the name, such as SHA256.
    let is_named =
        |known: &str| known == name || known.ends_with(&format!("_{}", name.to_lowercase().replace('-', "")));
    let Some(&(algorithm, _)) = ALGORITHMS.iter().find(|(_, known)| is_named(known)) else {
        return Err(Failure::unsupported(format!("the hashing algorithm {name}")));
    };
    let password = BASE64_STANDARD.decode(hash).ok().and_then(|hash| Password::from_hash(algorithm, &hash));
    password.ok_or_else(|| Failure::bad_request(format!("'password_hash' is not a hash by {name} in base64")))
}

/// With neither a password nor a hash, the user cannot log in. It may hash, so it runs on a blocking thread.
pub fn parse_user(name: &str, form: &Form) -> Result<User, Failure> {
    check_name("user", name).map_err(Failure::bad_request)?;
    if !form.object("limits")?.0.is_empty() {
        return Err(Failure::unsupported("user limits"));
    }
    let tags = Form::required("tags", form.words("tags")?)?;
    let given = |key| form.optional_text(key).map(Option::unwrap_or_default);
    let password = match (given("password")?, given("password_hash")?) {
        ("", hash) => parse_hash(hash, form)?,
        (password, "") => {
            Password::check(password).map_err(Failure::bad_request).and_then(|()| Ok(Password::new(password)?))?
        }
        _ => return Err(Failure::bad_request("give either 'password' or 'password_hash'")),
    };
    Ok(User { password, tags })
}

pub async fn whoami(call: Call) -> Reply {
    call.json(&json!({ "name": call.caller.name, "tags": call.caller.user.tags, "is_internal_user": true }))
}

/// The users that `keep` says to, in order of name.
pub async fn select(call: &Call, keep: fn(&Engine, &str) -> bool) -> Result<Vec<(String, User)>, Failure> {
    call.read(move |engine, _| {
        let kept = engine.users().filter(|(name, _)| keep(engine, name));
        Ok(kept.map(|(name, user)| (name.to_owned(), user.clone())).collect())
    })
    .await
}

async fn list_some(call: Call, keep: fn(&Engine, &str) -> bool) -> Reply {
    call.list(&select(&call, keep).await?.iter().map(|(name, user)| user_json(name, user)).collect::<Vec<_>>())
}

pub async fn list(call: Call) -> Reply {
    list_some(call, |_, _| true).await
}

pub async fn list_without_permissions(call: Call) -> Reply {
    list_some(call, |engine, name| !engine.hosts().any(|host| engine.permissions(host).contains_key(name))).await
}

pub async fn show(call: Call) -> Reply {
    let user = call.read(|engine, call| found(engine.user(call.name("user")).cloned())).await?;
    call.json(&user_json(call.name("user"), &user))
}

pub async fn set(call: Call) -> Reply {
    let (name, form) = (call.name("user").to_owned(), call.form()?);
    let user = tokio::task::spawn_blocking(move || parse_user(&name, &form)).await??;
    created(call.change(|engine, call| Ok(engine.set_user(call.name("user"), user))).await?)
}

pub async fn delete(call: Call) -> Reply {
    call.change(|engine, call| found(engine.remove_user(call.name("user")).then_some(()))).await?;
    done()
}

pub async fn delete_many(call: Call) -> Reply {
    let names = Form::required("users", call.form()?.words("users")?)?;
    call.change(move |engine, _| Ok(names.iter().filter(|name| engine.remove_user(name)).count())).await?;
    done()
}

/// The permissions in the virtual host and of the user that the path names, if it names any.
pub async fn select_permissions(call: &Call) -> Result<Vec<Value>, Failure> {
    let granted: Vec<_> = call
        .read(|engine, call| {
            let user = call.part("user").map(|name| found(engine.user(name).and(Some(name)))).transpose()?;
            let in_host = |host| engine.permissions(host).iter().map(move |entry| (host, entry));
            let all = call.hosts(engine)?.into_iter().flat_map(in_host);
            let kept = all.filter(|(_, (name, _))| user.is_none_or(|user| ***name == *user));
            Ok(kept.map(|(host, (user, it))| (engine.host_name(host).to_owned(), user.clone(), it.clone())).collect())
        })
        .await?;
    let written = granted.into_iter().map(|(host, user, it)| {
        json!({ "user": user, "vhost": host, "configure": it.configure, "write": it.write, "read": it.read })
    });
    Ok(written.collect())
}

pub async fn list_permissions(call: Call) -> Reply {
    call.list(&select_permissions(&call).await?)
}

pub async fn show_permissions(call: Call) -> Reply {
    call.json(found(select_permissions(&call).await?.first())?)
}

pub fn parse_permissions(form: &Form) -> Result<Permissions, Failure> {
    Ok(Permissions {
        configure: form.pattern("configure")?,
        write: form.pattern("write")?,
        read: form.pattern("read")?,
    })
}

/// The virtual host in which to give a user permissions.
pub fn host_to_grant_in(engine: &Engine, host: &str, user: &str) -> Result<HostKey, Failure> {
    engine.user(user).and(engine.host(host)).ok_or_else(|| Failure::bad_request("vhost_or_user_not_found"))
}

pub async fn grant(call: Call) -> Reply {
    let permissions = parse_permissions(&call.form()?)?;
    let replaced = call.change(|engine, call| {
        let host = host_to_grant_in(engine, call.name("vhost"), call.name("user"))?;
        Ok(engine.set_permissions(host, call.name("user"), Some(permissions)))
    });
    created(!replaced.await?)
}

pub async fn revoke(call: Call) -> Reply {
    call.change(|engine, call| {
        found(engine.set_permissions(call.host(engine)?, call.name("user"), None).then_some(()))
    })
    .await?;
    done()
}
