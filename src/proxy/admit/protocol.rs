//! The six ways in which a call reaches the pipeline, and which checks apply to each.
//!
//! All of them are judged, held for approval, marked, confirmed and recorded. The other steps ask the table below.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// An HTTP request, also the handshake of a WebSocket and MCP over HTTP.
    Http,
    /// A model call on a WebSocket, as the POST that it stands for. Its handshake has been admitted as `Http`.
    SocketCall,
    /// A line from an MCP client to a server on stdio. It stays on the agent's machine.
    McpStdio,
    /// A tool call in a model's reply, or an MCP server's request for sampling. It goes to the agent.
    ReplyTool,
    /// A TLS connection whose bytes pass unread, under `intercept = false`.
    Tls,
    /// Any connection whose bytes pass unread, under `protocol = "tcp"`.
    Tcp,
}

pub struct Checks {
    /// The rules on requests judge it. The rules on tools judge the tool calls of every protocol.
    pub request_rules: bool,
    /// The keys in its head must be this run's stand-ins, each within its credential's scope.
    pub credentials: bool,
    /// It can cost money, which is reserved first.
    pub budget: bool,
    /// It counts against `limits.max_requests` and `limits.requests_per_minute`.
    pub request_limits: bool,
    /// It has a connection of its own, so its addresses are vetted.
    pub address_guard: bool,
}

impl Protocol {
    pub fn is_unread(self) -> bool {
        matches!(self, Self::Tls | Self::Tcp)
    }

    pub fn checks(self) -> Checks {
        #[rustfmt::skip]
        let (request_rules, credentials, budget, request_limits, address_guard) = match self {
            //                   rules  keys   budget limits guard
            Self::Http =>       (true,  true,  true,  true,  true),
            // It travels on its handshake's connection, whose address was vetted.
            Self::SocketCall => (true,  true,  true,  true,  false),
            Self::McpStdio =>   (false, false, false, true,  false),
            // The request that it answers has been through the pipeline.
            Self::ReplyTool =>  (false, false, false, false, false),
            // `judge` never lets a host go unread that has a credential or a meter.
            Self::Tls =>        (true,  false, false, true,  true),
            Self::Tcp =>        (true,  false, false, true,  true),
        };
        Checks { request_rules, credentials, budget, request_limits, address_guard }
    }
}
