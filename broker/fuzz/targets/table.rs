//! Field tables. `amq-protocol`, which shares no code with the broker's reader, gives a second opinion.

#![no_main]

use amq_protocol::types::parsing::parse_field_table;
use wire::table::{TOO_DEEP, Table, Value};

const DEPTH: u8 = 16;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let table = Table(input);
    let verdict = table.validate(DEPTH);
    let with_length = [&(input.len() as u32).to_be_bytes(), input].concat();
    // It also reads the type `U`, which RabbitMQ does not.
    if let Ok((_, theirs)) = parse_field_table(&with_length[..])
        && !input.contains(&b'U')
    {
        assert!(matches!(verdict, Ok(()) | Err(TOO_DEEP)), "a sound table was refused: {verdict:?}");
        assert!(theirs.inner().keys().all(|name| table.get(name.as_str()).is_some()));
    }

    // Reading needs no validation to be safe.
    let copy = table.without(&[]);
    assert!(input.starts_with(&copy));
    if verdict.is_err() {
        return;
    }
    assert_eq!(copy, input, "a valid table is read to its end");
    assert!(depth(Value::Table(table)) <= DEPTH);
    assert!(Table(&table.without(&["CC"])).get("CC").is_none());

    let rewritten = rewrite(table);
    assert_eq!(Table(&rewritten).validate(DEPTH), Ok(()));
    assert_eq!(rewrite(Table(&rewritten)), rewritten, "a value is written in one way only");
});

fn depth(value: Value<'_>) -> u8 {
    match value {
        Value::Table(table) => 1 + table.fields().map(|field| depth(field.value)).max().unwrap_or(0),
        Value::Array(array) => 1 + array.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn rewrite(table: Table<'_>) -> Vec<u8> {
    let mut written = Vec::new();
    table.fields().for_each(|field| field.value.put_field(field.name, &mut written));
    written
}
