//! Who may call, and how much they may ask.

/// The API's settings. Each request reads them once, so a change applies from the next request on.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// With any key here, a request over TCP must bear one of them, or the admin key.
    pub api_keys: Vec<String>,
    /// Opens the management routes over TCP. Without it they are for the socket alone.
    pub admin_key: Option<String>,
    /// Host names that reach this server, besides `localhost` and IP addresses. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// Web origins (`https://chat.example`) whose pages may call. `*` is any.
    pub allowed_origins: Vec<String>,
    /// A larger request body gets 413.
    pub max_body_bytes: usize,
    /// With this many requests running or waiting, the next gets 429.
    pub max_requests: usize,
    /// Writes request bodies to the log.
    pub log_prompts: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            admin_key: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            max_body_bytes: 32 << 20,
            max_requests: 64,
            log_prompts: false,
        }
    }
}
