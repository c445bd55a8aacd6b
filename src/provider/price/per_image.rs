//! Models that bill by the image. Neither price list has them, and their replies report no usage.

use super::card::{Card, Rates};
use crate::provider::demand::ImageOrder;

/// The most pixels, and US dollars at standard and at HD quality, in rising order.
pub type ImagePrices = &'static [(u64, f64, f64)];

const DALL_E_2: ImagePrices = &[(256 * 256, 0.016, 0.016), (512 * 512, 0.018, 0.018), (u64::MAX, 0.02, 0.02)];
const DALL_E_3: ImagePrices = &[(1024 * 1024, 0.04, 0.08), (u64::MAX, 0.08, 0.12)];
const DALL_E_3_ON_AZURE: ImagePrices = &[(1024 * 1024, 0.044, 0.088), (u64::MAX, 0.088, 0.132)];
const DEFAULT_PIXELS: u64 = 1024 * 1024;

/// `model` is in lower case, and may have a router's prefix.
pub fn card(provider: Option<&str>, model: &str) -> Option<Card> {
    let is_on_azure = provider == Some("azure") || model.starts_with("azure/");
    let image_prices = match model.rsplit('/').next()? {
        "dall-e-2" => DALL_E_2,
        "dall-e-3" if is_on_azure => DALL_E_3_ON_AZURE,
        "dall-e-3" => DALL_E_3,
        _ => return None,
    };
    Some(Card { image_prices, regional: 1.0, ..Card::new(vec![Rates::default()]) })
}

pub fn usd(prices: ImagePrices, order: &ImageOrder) -> f64 {
    let size = prices.iter().find(|(pixels, ..)| order.pixels.unwrap_or(DEFAULT_PIXELS) <= *pixels);
    size.map_or(0.0, |(_, standard, hd)| order.count as f64 * if order.is_hd { hd } else { standard })
}
