//! Many floats in JSON, exactly and in half the space of their digits.

use std::ops::Deref;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Written as the base64 of little-endian f32 values. A clone shares them.
#[derive(Clone, Debug, PartialEq)]
pub struct Floats(Arc<[f32]>);

impl Floats {
    pub fn are_finite(&self) -> bool {
        self.iter().all(|value| value.is_finite())
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.0
    }
}

impl FromIterator<f32> for Floats {
    fn from_iter<Values: IntoIterator<Item = f32>>(values: Values) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Serialize for Floats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes: Vec<u8> = self.iter().flat_map(|value| value.to_le_bytes()).collect();
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de> Deserialize<'de> for Floats {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)?;
        match bytes.as_chunks() {
            (values, []) => Ok(values.iter().copied().map(f32::from_le_bytes).collect()),
            _ => Err(de::Error::custom("a number is cut short")),
        }
    }
}
