//! Both ends over a pipe in memory, on a paused clock: a wait that runs out shows that nothing could move.

use tokio::io::{DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::cloud::Opener;
use super::*;

const MOMENT: Duration = Duration::from_secs(1);

struct Rig {
    opener: Opener,
    /// The far end of each stream that the node has opened.
    targets: mpsc::UnboundedReceiver<DuplexStream>,
    /// Ending it leaves both ends with a link that is open and silent.
    link: JoinHandle<()>,
    node: JoinHandle<String>,
    cloud: JoinHandle<String>,
}

impl Rig {
    async fn new() -> Self {
        let (near, left) = duplex(4096);
        let (right, far) = duplex(4096);
        let left = Box::leak(Box::new(left));
        let right = Box::leak(Box::new(right));
        let link = tokio::spawn(async { drop(tokio::io::copy_bidirectional(left, right).await) });
        let (sender, targets) = mpsc::unbounded_channel();
        let dial = move |target: String| {
            let sender = sender.clone();
            async move {
                if target != "host:22" {
                    return Err(Refusal::new(StatusCode::FORBIDDEN, format!("no\r\n{target}")));
                }
                let (ours, theirs) = duplex(4096);
                sender.send(theirs).unwrap();
                Ok(Box::new(ours) as Io)
            }
        };
        let node = tokio::spawn(async {
            let mut io: Io = Box::new(far);
            node::greet(&mut io, "till").await.unwrap();
            node::serve(io, dial).await
        });
        let (name, opener, driver) = cloud::admit(Box::new(near), |_| Ok(())).await.unwrap();
        assert_eq!(name, "till");
        Self { opener, targets, link, node, cloud: tokio::spawn(driver.run()) }
    }

    async fn ask(&self, target: &str) -> Result<Io, Refusal> {
        timeout(MOMENT, self.opener.clone().open(target)).await.unwrap().unwrap()
    }

    async fn open(&mut self) -> (Io, Io) {
        (self.ask("host:22").await.unwrap(), Box::new(self.targets.recv().await.unwrap()))
    }
}

/// Writes until no more is taken, and returns how much was.
async fn fill(io: &mut Io) -> usize {
    let mut total = 0;
    while let Ok(written) = timeout(MOMENT, io.write(&[7; 4096])).await {
        total += written.unwrap();
        assert!(total < 2 * WINDOW as usize, "nothing holds the writer back");
    }
    total
}

/// Sends four windows, ends that way, and checks what arrives.
async fn pass(from: &mut Io, to: &mut Io) {
    let sent = Vec::from_iter((0..4 * WINDOW).map(|it| (it % 251) as u8));
    let mut received = Vec::new();
    let send = async { from.write_all(&sent).await.and(from.shutdown().await) };
    timeout(MOMENT, async { tokio::try_join!(send, to.read_to_end(&mut received)) }).await.unwrap().unwrap();
    assert!(received == sent);
}

#[tokio::test(start_paused = true)]
async fn streams_that_are_stalled_both_ways_hold_up_no_other_and_either_way_may_end_first() {
    let mut rig = Rig::new().await;
    let mut stalled = Vec::new();
    for _ in 0..8 {
        let (mut caller, mut target) = rig.open().await;
        assert!(fill(&mut caller).await.min(fill(&mut target).await) >= WINDOW as usize);
        stalled.push((caller, target));
    }
    let (mut caller, mut target) = rig.open().await;
    pass(&mut caller, &mut target).await;
    pass(&mut target, &mut caller).await;
    let (mut caller, mut target) = rig.open().await;
    pass(&mut target, &mut caller).await;
    pass(&mut caller, &mut target).await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_past_the_limit_is_refused_until_a_stalled_one_is_given_up() {
    let mut rig = Rig::new().await;
    let mut open = Vec::new();
    for _ in 1..MAX_STREAMS {
        open.push(rig.open().await);
    }
    let (mut caller, mut target) = rig.open().await;
    assert_eq!(rig.ask("host:22").await.err().unwrap().why, "it has its limit of 256 streams");
    tokio::join!(fill(&mut caller), fill(&mut target));
    drop(caller);
    sleep(40 * MOMENT).await;
    assert!(target.write(b"x").await.is_err());
    rig.open().await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_arrives_with_its_cause_on_one_line() {
    let refusal = Rig::new().await.ask("host:23").await.err().unwrap();
    assert_eq!((refusal.status, refusal.why.as_str()), (StatusCode::FORBIDDEN, "no  host:23"));

    let (near, far) = duplex(4096);
    let mut far: Io = Box::new(far);
    let judge = |name: &str| Err(format!("not\n{name}").into());
    let (admitted, greeted) = tokio::join!(cloud::admit(Box::new(near), judge), node::greet(&mut far, "till"));
    assert_eq!((admitted.is_err(), greeted.map_err(|it| it.to_string())), (true, Err("refused: not till".into())));
}

#[tokio::test(start_paused = true)]
async fn a_greeting_with_no_end_is_refused() {
    let (near, mut far) = duplex(4096);
    far.write_all(&[b'a'; MAX_LINE]).await.unwrap();
    assert!(
        cloud::admit(Box::new(near), |_| Ok(())).await.err().unwrap().to_string().contains("longer than the limit")
    );
}

#[tokio::test(start_paused = true)]
async fn an_idle_tunnel_lasts_and_a_silent_one_is_given_up_at_both_ends() {
    let mut rig = Rig::new().await;
    sleep(600 * MOMENT).await;
    let (mut caller, mut target) = rig.open().await;
    rig.link.abort();
    timeout(61 * MOMENT, rig.node).await.unwrap().unwrap();
    assert_eq!(timeout(61 * MOMENT, rig.cloud).await.unwrap().unwrap(), "it answers no ping");
    assert!(caller.read_u8().await.is_err() && target.read_u8().await.is_err());
}

#[test]
fn pauses_are_spread_widely_and_grow_to_a_bound() {
    let range = |failures| [0.0, 1.0].map(|chance| pause(failures, chance).as_millis());
    assert_eq!([0, 1, u32::MAX].map(range), [[200, 2000], [400, 4000], [3000, 30_000]]);
}
