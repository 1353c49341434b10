//! Times each of the library's paths on real servers, which it starts: `cargo bench --bench paths -- [WORD…]`
//! runs the rows whose names contain every word. `ACKORD_SCALE=10` multiplies the number of messages.

mod consuming;
mod outbox;
mod rig;

use rig::Rig;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let rig = Rig::new(std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect())?;
    outbox::run(&rig).await?;
    consuming::run(&rig).await
}
