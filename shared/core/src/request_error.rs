//! The error for a rejected request.

use http::StatusCode;

/// An HTTP error response. `description` names the violated rule and the invalid value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{description}")]
pub struct RequestError {
    pub status: StatusCode,
    pub description: String,
}

impl RequestError {
    pub fn new(status: StatusCode, description: impl Into<String>) -> Self {
        Self { status, description: description.into() }
    }

    pub fn bad_request(description: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, description)
    }

    /// Returns the response body, in Orion's error format.
    pub fn to_json(&self) -> String {
        let error = match self.status {
            StatusCode::PAYLOAD_TOO_LARGE => "RequestEntityTooLarge".to_owned(),
            status => status.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        serde_json::json!({ "error": error, "description": self.description }).to_string()
    }
}

/// Quotes untrusted `text` for an error message, truncated to 80 characters.
pub fn quote_truncated(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
