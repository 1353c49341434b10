//! Users and their permissions, as resources.

use serde_json::json;
use sha2::Sha512;

use super::nodes::{PASSWORD, on_both, salted};
use crate::brokers::unique;
use crate::client::Refused;

#[test]
fn a_user_is_made_given_a_new_password_and_deleted() {
    on_both(|host| {
        let (node, user) = (host.node, unique("clerk"));
        let play = |script: &str| host.play(&script.replace("$user", &user));
        play(
            r#"PUT users/$user {"password": "密码: 1", "tags": "management,auditor"} -> 201
            GET users/$user -> 200 {"name": "$user", "tags": ["management", "auditor"], "limits": {}}
            GET users/$user/permissions -> 200 []
            PUT permissions/$host/$user {"configure": "", "write": "", "read": ""} -> 201"#,
        );
        assert_eq!(node.api(&user, "密码: 1").get("whoami")["name"], user);
        let connection = node.log_in(&user, "密码: 1", &host.name).unwrap();

        play(r#"PUT users/$user {"password": "second", "tags": ["monitoring"]} -> 204"#);
        node.log_in(&user, "密码: 1", &host.name).closes_connection(403, "Login was refused");
        node.api(&user, "密码: 1").play("GET whoami -> 401");
        node.api(&user, "second").play(r#"GET whoami -> 200 {"tags": ["monitoring"]}"#);
        connection.channel();

        play(
            r#"GET connections/username/$user ~> 200 [{"user": "$user"}]
            DELETE users/$user -> 204
            DELETE users/$user -> 404
            GET users/$user -> 404
            GET vhosts/$host/permissions -> 200 [{"user": "guest"}]"#,
        );
        connection.failure().closes_connection(320, "is deleted");
        node.api(&user, "second").play("GET whoami -> 401");
    });
}

#[test]
fn a_password_can_be_given_as_a_hash_or_not_at_all() {
    on_both(|host| {
        let (user, hash) = (host.user(""), salted::<Sha512>("long"));
        let set = |body| host.node.guest().must("PUT", &format!("users/{user}"), body);
        set(json!({"password_hash": hash, "hashing_algorithm": "rabbit_password_hashing_sha512", "tags": ""}));
        host.play(&format!(r#"GET users/{user} -> 200 {{"password_hash": "{hash}"}}"#));
        host.node.log_in(&user, "long", &host.name).unwrap();

        set(json!({"password_hash": "", "tags": ""}));
        for password in ["", "long", PASSWORD] {
            host.node.log_in(&user, password, &host.name).closes_connection(403, "Login was refused");
        }
    });
}

#[test]
fn a_user_needs_tags_and_one_kind_of_password() {
    on_both(|host| {
        host.play(
            r#"PUT users/odd {"password": "a"} -> 400
            PUT users/odd {"password": "a", "password_hash": "YQ==", "tags": ""} -> 400
            GET users/odd -> 404"#,
        );
    });
}

#[test]
fn a_user_that_is_put_with_tags_alone_loses_its_password() {
    on_both(|host| {
        let user = host.user("");
        host.play(&format!(r#"PUT users/{user} {{"tags": "management"}} -> 204"#));
        host.play_as(&user, r#"GET whoami -> 401 {"reason": "Not_Authorized"}"#);
    });
}

#[test]
fn permissions_are_granted_shown_and_revoked() {
    on_both(|host| {
        let (user, other) = (host.user(""), host.user(""));
        let script = r#"PUT permissions/$host/$user {"configure": "^a", "write": "^b", "read": ""} -> 204
            GET permissions/$host/$user
                -> 200 {"user": "$user", "vhost": "$host", "configure": "^a", "write": "^b", "read": ""}
            GET users/$user/permissions -> 200 [{"vhost": "$host", "configure": "^a"}]
            PUT permissions/$host/$user {"configure": "(", "write": "", "read": ""} -> 400
            PUT permissions/$host/$user {"configure": ""} -> 400
            PUT permissions/$host/nobody {"configure": "", "write": "", "read": ""} -> 400
            PUT permissions/nowhere/$user {"configure": "", "write": "", "read": ""} -> 400
            DELETE permissions/$host/$user -> 204
            DELETE permissions/$host/$user -> 404
            GET permissions/$host/$user -> 404"#;
        host.play(&script.replace("$user", &user));
        let idle = host.node.guest().get("users/without-permissions");
        let is_idle = |name: &str| idle.as_array().unwrap().iter().any(|user| user["name"] == name);
        assert!(is_idle(&user) && !is_idle(&other), "{idle}");
        host.play(&format!(
            r#"POST users/bulk-delete {{"users": ["{user}", "nobody", "{other}"]}} -> 204
            GET users/{user} -> 404
            GET users/{other} -> 404"#
        ));
    });
}
