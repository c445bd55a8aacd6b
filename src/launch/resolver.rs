//! The isolated agent's name server. It knows every name and asks nobody: a query alone can carry data out.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Message, MessageType};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use tokio::net::UdpSocket;

use crate::proxy::inbound::sniff::EVERY_NAME;

const TTL_SECONDS: u32 = 300;

pub async fn serve(socket: UdpSocket) {
    let mut packet = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut packet).await
            && let Some(answer) = answer(&packet[..length])
        {
            socket.send_to(&answer, client).await.ok();
        }
    }
}

fn answer(packet: &[u8]) -> Option<Vec<u8>> {
    let asked = Message::from_vec(packet).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let query = asked.queries.into_iter().next()?;
    let mut answer = Message::response(asked.metadata.id, asked.metadata.op_code);
    (answer.metadata.recursion_desired, answer.metadata.recursion_available) =
        (asked.metadata.recursion_desired, true);
    if query.query_type == RecordType::A {
        let address = if query.name.is_localhost() { Ipv4Addr::LOCALHOST } else { EVERY_NAME };
        answer.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into())));
    }
    answer.add_query(query).to_vec().ok()
}
