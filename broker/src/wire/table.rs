//! Field tables, read in place. A field that is copied keeps its bytes, and so its exact type.

use amq_protocol::types::FieldTable;
use amq_protocol::types::generation::gen_field_table;

use super::{Cursor, Malformed, put_long_string, put_short_string};

/// The one fault in a table that is a limit of ours, and not a breach of the protocol.
pub const TOO_DEEP: Malformed = Malformed("tables are nested too deeply");

/// A table's bytes, without the length before them. Reading stops at the first malformed field.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Table<'a>(pub &'a [u8]);

/// An array's bytes, without the length before them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Array<'a>(pub &'a [u8]);

/// A field's value, with the widths of numbers forgotten.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// `V`.
    Void,
    /// `t`.
    Boolean(bool),
    /// Any integer type.
    Integer(i64),
    /// `f` or `d`.
    Float(f64),
    /// `D`: the scale and the digits.
    Decimal(u8, u32),
    /// `T`.
    Timestamp(u64),
    /// `S`.
    Text(&'a [u8]),
    /// `x`.
    Bytes(&'a [u8]),
    /// `A`.
    Array(Array<'a>),
    /// `F`.
    Table(Table<'a>),
}

/// One field of a table.
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    /// Its name.
    pub name: &'a [u8],
    /// Its value.
    pub value: Value<'a>,
    /// All of its bytes: name, type and value.
    pub wire: &'a [u8],
}

impl Field<'_> {
    /// What RabbitMQ calls the field's type in its errors.
    pub fn type_name(&self) -> &'static str {
        match self.wire[1 + self.name.len()] {
            b't' => "bool",
            b'b' => "byte",
            b'B' => "unsignedbyte",
            b's' => "short",
            b'u' => "unsignedshort",
            b'I' => "signedint",
            b'i' => "unsignedint",
            b'l' | b'L' => "long",
            b'f' => "float",
            b'd' => "double",
            b'D' => "decimal",
            b'T' => "timestamp",
            b'S' => "longstr",
            b'x' => "binary",
            b'A' => "array",
            b'F' => "table",
            _ => "void",
        }
    }
}

impl<'a> Table<'a> {
    /// The wire bytes of a parsed table, with the fields in order of name.
    pub fn encode(table: &FieldTable) -> Result<Vec<u8>, Malformed> {
        let written =
            gen_field_table(table)(Vec::new().into()).map_err(|_| Malformed("the table cannot be encoded"))?;
        Ok(written.into_inner().0.split_off(4))
    }

    /// Checks every field, and that the table, counted as one level, nests no deeper than `depth`.
    pub fn validate(self, depth: u8) -> Result<(), Malformed> {
        Value::Table(self).validate(depth)
    }

    /// The fields, in wire order.
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> + Clone {
        let mut cursor = Cursor(self.0);
        std::iter::from_fn(move || {
            let start = cursor.0;
            let (name, value) = (cursor.short_string().ok()?, Value::parse(&mut cursor).ok()?);
            Some(Field { name, value, wire: &start[..start.len() - cursor.0.len()] })
        })
    }

    /// The first field called `name`.
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.fields().find(|field| field.name == name.as_ref()).map(|field| field.value)
    }

    /// A copy without the fields called any of `names`.
    pub fn without(self, names: &[&str]) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.0.len());
        for field in self.fields().filter(|field| !names.iter().any(|name| name.as_bytes() == field.name)) {
            copy.extend_from_slice(field.wire);
        }
        copy
    }
}

impl<'a> Array<'a> {
    /// The values, in order.
    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        let mut cursor = Cursor(self.0);
        std::iter::from_fn(move || Value::parse(&mut cursor).ok())
    }
}

impl<'a> Value<'a> {
    /// The bytes of a long string.
    pub fn text(self) -> Option<&'a [u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The value of a boolean.
    pub fn boolean(self) -> Option<bool> {
        if let Self::Boolean(boolean) = self { Some(boolean) } else { None }
    }

    /// The value of an integer of any width.
    pub fn integer(self) -> Option<i64> {
        if let Self::Integer(integer) = self { Some(integer) } else { None }
    }

    /// Appends the value to a table under `name`.
    pub fn put_field(self, name: impl AsRef<[u8]>, table: &mut Vec<u8>) {
        put_short_string(name.as_ref(), table);
        self.put(table);
    }

    /// Appends the value to an array. Numbers take their widest type, so equal values have equal bytes.
    pub fn put(self, out: &mut Vec<u8>) {
        let mut fixed = |kind: u8, bytes: &[u8]| out.extend([kind].iter().chain(bytes));
        let (kind, bytes) = match self {
            Self::Void => return fixed(b'V', &[]),
            Self::Boolean(value) => return fixed(b't', &[value.into()]),
            Self::Integer(value) => return fixed(b'l', &value.to_be_bytes()),
            Self::Float(value) => return fixed(b'd', &value.to_be_bytes()),
            Self::Decimal(scale, digits) => return fixed(b'D', &[&[scale][..], &digits.to_be_bytes()].concat()),
            Self::Timestamp(value) => return fixed(b'T', &value.to_be_bytes()),
            Self::Text(bytes) => (b'S', bytes),
            Self::Bytes(bytes) => (b'x', bytes),
            Self::Array(Array(bytes)) => (b'A', bytes),
            Self::Table(Table(bytes)) => (b'F', bytes),
        };
        out.push(kind);
        put_long_string(bytes, out);
    }

    fn parse(cursor: &mut Cursor<'a>) -> Result<Self, Malformed> {
        Ok(match cursor.byte()? {
            b'V' => Self::Void,
            b't' => Self::Boolean(cursor.byte()? != 0),
            b'b' => Self::Integer(i8::from_be_bytes(cursor.array()?).into()),
            b'B' => Self::Integer(cursor.byte()?.into()),
            b's' => Self::Integer(i16::from_be_bytes(cursor.array()?).into()),
            b'u' => Self::Integer(u16::from_be_bytes(cursor.array()?).into()),
            b'I' => Self::Integer(i32::from_be_bytes(cursor.array()?).into()),
            b'i' => Self::Integer(u32::from_be_bytes(cursor.array()?).into()),
            b'l' | b'L' => Self::Integer(i64::from_be_bytes(cursor.array()?)),
            b'f' => Self::Float(f32::from_be_bytes(cursor.array()?).into()),
            b'd' => Self::Float(f64::from_be_bytes(cursor.array()?)),
            b'D' => Self::Decimal(cursor.byte()?, u32::from_be_bytes(cursor.array()?)),
            b'T' => Self::Timestamp(u64::from_be_bytes(cursor.array()?)),
            b'S' => Self::Text(cursor.long_string()?),
            b'x' => Self::Bytes(cursor.long_string()?),
            b'A' => Self::Array(Array(cursor.long_string()?)),
            b'F' => Self::Table(Table(cursor.long_string()?)),
            _ => return Err(Malformed("a field has an unknown type")),
        })
    }

    fn validate(self, depth: u8) -> Result<(), Malformed> {
        let (Self::Table(Table(bytes)) | Self::Array(Array(bytes))) = self else { return Ok(()) };
        let depth = depth.checked_sub(1).ok_or(TOO_DEEP)?;
        let mut cursor = Cursor(bytes);
        while !cursor.0.is_empty() {
            if matches!(self, Self::Table(_)) {
                cursor.short_string()?;
            }
            Value::parse(&mut cursor)?.validate(depth)?;
        }
        Ok(())
    }
}
