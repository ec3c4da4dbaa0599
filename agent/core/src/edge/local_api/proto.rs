//! Protobuf without a schema: enough to find a field, and to pass on those that are not known.

pub struct Field<'a> {
    pub number: u64,
    /// Empty unless the field is text, bytes or a message.
    pub content: &'a [u8],
    /// As it was written, with its tag.
    pub whole: &'a [u8],
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| *byte < 0x80)?;
    let own = bytes.split_off(..=last)?;
    Some(own.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

/// `None` where the bytes are not a message.
pub fn fields(mut rest: &[u8]) -> Option<Vec<Field<'_>>> {
    let mut all = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        let tag = take_varint(&mut rest)?;
        let content: &[u8] = match tag & 7 {
            0 => take_varint(&mut rest).map(|_| &[])?,
            1 => rest.split_off(..8).map(|_| &[])?,
            5 => rest.split_off(..4).map(|_| &[])?,
            2 => {
                let length = take_varint(&mut rest)?.try_into().ok()?;
                rest.split_off(..length)?
            }
            _ => return None,
        };
        all.push(Field { number: tag >> 3, content, whole: &start[..start.len() - rest.len()] });
    }
    Some(all)
}

/// A field's content, which is empty where the field is absent.
pub fn bytes(message: &[u8], number: u64) -> Option<&[u8]> {
    Some(fields(message)?.iter().rfind(|it| it.number == number).map_or(&[], |it| it.content))
}

pub fn text(message: &[u8], number: u64) -> Option<String> {
    String::from_utf8(bytes(message, number)?.to_vec()).ok()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

pub fn number(field: u64, value: i64) -> Vec<u8> {
    [varint(field << 3), varint(value.cast_unsigned())].concat()
}

/// What stands before a field's content.
pub fn head(field: u64, length: usize) -> Vec<u8> {
    [varint(field << 3 | 2), varint(length as u64)].concat()
}

pub fn nested(field: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    [&head(field, content.as_ref().len()), content.as_ref()].concat()
}

/// The message with one field's content replaced.
pub fn with(message: &[u8], field: u64, content: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    let others = fields(message)?.into_iter().filter(|it| it.number != field).flat_map(|it| it.whole);
    Some(others.copied().chain(nested(field, content)).collect())
}
