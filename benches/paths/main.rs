//! Times each of the library's paths on real servers, which it starts: `cargo bench --bench paths -- [WORD…]`
//! runs the rows whose names contain one of the words. docs/performance.md lists the `BENCH_` variables.

#[path = "../../tests/library/certificates.rs"]
mod certificates;
mod command;
mod consuming;
mod distance;
mod floors;
mod management;
mod outbox;
mod rig;
mod servers;

use rig::Rig;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let rig = Rig::new()?;
    floors::run(&rig).await?;
    outbox::run(&rig).await?;
    consuming::run(&rig).await?;
    command::run(&rig).await?;
    rig.row("management API", async |_| management::requests(&rig)).await
}
