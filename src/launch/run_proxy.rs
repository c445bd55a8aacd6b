//! Reaching a run's proxy as its client. The run chose the address, so no guard applies.

use std::path::PathBuf;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::base::basic;
use crate::base::target::Target;
use crate::proxy::inbound::tcp::NO_ROUTE_HEADER;
use crate::upstream::dial::{self, Dialler, Duplex};

pub struct RunProxy {
    pub target: Target,
    /// `run:token`.
    pub login: String,
    dialler: Dialler,
}

impl RunProxy {
    pub fn new(target: Target, login: String, ca_files: &[PathBuf]) -> Result<Self> {
        Ok(Self { target, login, dialler: Dialler::new(ca_files)? })
    }

    /// With TLS if the proxy has it.
    pub async fn dial(&self) -> Result<Box<dyn Duplex>> {
        let stream = self.dial_bare().await?;
        if !self.target.tls {
            return Ok(stream);
        }
        Ok(self.dialler.secure(stream, &self.target.host, false).await?.0)
    }

    /// A client that wants the proxy itself, as that of a child run does, is connected to it directly.
    pub async fn tunnel(&self, target: &Target) -> Result<Box<dyn Duplex>> {
        if (&target.host, target.port) == (&self.target.host, self.target.port) {
            return self.dial_bare().await;
        }
        dial::tunnel(self.dial().await?, Some(&self.login), &format!("{}:{}", target.host, target.port)).await
    }

    /// Returns once the proxy has recorded it.
    pub async fn report_no_route(&self, target: &Target) -> Result<()> {
        let (mut stream, name, login) =
            (self.dial().await?, target.host_and_port(), basic::header(&self.login));
        let head = format!("CONNECT {name} HTTP/1.1\r\nhost: {name}\r\nproxy-authorization: {login}\r\n");
        stream.write_all(format!("{head}{NO_ROUTE_HEADER}: 1\r\n\r\n").as_bytes()).await?;
        stream.flush().await?;
        Ok(stream.read_u8().await.map(drop)?)
    }

    async fn dial_bare(&self) -> Result<Box<dyn Duplex>> {
        let tcp = TcpStream::connect(format!("{}:{}", self.target.host, self.target.port)).await?;
        tcp.set_nodelay(true)?;
        Ok(Box::new(tcp))
    }
}
