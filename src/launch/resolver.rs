//! The isolated agent's name server. It knows every name and asks nobody: a query alone can carry data out.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Message, MessageType};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use tokio::net::UdpSocket;

use crate::base::target::Host;
use crate::proxy::inbound::sniff::SHARED_ADDRESS;

const TTL_SECONDS: u32 = 300;

/// `address_for` may block.
pub async fn serve(socket: UdpSocket, address_for: impl Fn(Host) -> Ipv4Addr + Clone + Send + 'static) {
    let mut packet = [0; 1500];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut packet).await else { continue };
        let address_for = address_for.clone();
        if let Ok(Some(answer)) =
            tokio::task::spawn_blocking(move || answer(&packet[..length], address_for)).await
        {
            socket.send_to(&answer, client).await.ok();
        }
    }
}

fn answer(packet: &[u8], address_for: impl Fn(Host) -> Ipv4Addr) -> Option<Vec<u8>> {
    let asked = Message::from_vec(packet).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let query = asked.queries.into_iter().next()?;
    let mut answer = Message::response(asked.metadata.id, asked.metadata.op_code);
    (answer.metadata.recursion_desired, answer.metadata.recursion_available) =
        (asked.metadata.recursion_desired, true);
    if query.query_type == RecordType::A {
        let address = match query.name.to_ascii().parse::<Host>() {
            _ if query.name.is_localhost() => Ipv4Addr::LOCALHOST,
            Ok(name) if name.ip().is_none() => address_for(name),
            _ => SHARED_ADDRESS,
        };
        answer.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into())));
    }
    answer.add_query(query).to_vec().ok()
}
