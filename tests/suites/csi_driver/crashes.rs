//! The bundled CSI driver under kills and power cuts.

use std::thread;
use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

use super::rig::*;

suite!(; holdfast_only:
    what_was_answered_survives_a_power_cut_and_a_crash_leaves_nothing_frozen,
    a_call_that_a_kill_cuts_short_can_be_repeated,
    a_power_cut_among_calls_leaves_only_whole_volumes,
);

fn what_was_answered_survives_a_power_cut_and_a_crash_leaves_nothing_frozen(t: &Scope) {
    let mut rig = Rig::alone(t, &[]);
    for name in ["kept", "gone", "grown"] {
        rig.create(order(name, "ext4", 16)).unwrap();
    }
    rig.mount("kept", "ext4");
    rig.node.sh("echo sold >/run/pod/kept/entry");
    rig.snapshot("moment", "kept").unwrap();

    // What a driver leaves if it dies during a snapshot.
    rig.kill();
    rig.node.sh(&format!(
        "cd {POOL}; mkdir drafts/half; touch drafts/half/image volumes/kept/frozen; fsfreeze --freeze /run/stage/kept"
    ));
    rig.start();
    assert!(rig.node.run("fsfreeze --unfreeze /run/stage/kept").stderr.contains("Invalid argument"));
    assert_eq!(rig.node.sh(&format!("find {POOL} -name half -o -name frozen")), "");

    let steps: [fn(&Rig); 3] = [
        |rig| rig.delete("gone").unwrap(),
        |rig| rig.expand("grown", 24).unwrap(),
        |rig| drop(rig.restore("moment", order("restored", "ext4", 16)).unwrap()),
    ];
    for step in steps {
        step(&rig);
        let before = rig.volumes();
        rig.node.cut_power();
        rig.node.power_on();
        rig.start();
        assert_eq!(rig.volumes(), before);
    }
    assert_eq!(rig.volumes(), [("grown".into(), 24), ("kept".into(), 16), ("restored".into(), 16)]);
    for name in ["kept", "restored"] {
        rig.mount(name, "ext4");
        assert_eq!(rig.node.read(&format!("/run/pod/{name}/entry")), "sold\n");
    }
}

fn a_call_that_a_kill_cuts_short_can_be_repeated(t: &Scope) {
    let mut rig = Rig::alone(t, &["--capacity=512Mi"]);
    let steps: [fn(&Rig) -> Outcome<()>; 12] = [
        |rig| rig.create(order("first", "ext4", 16)).map(drop),
        |rig| rig.stage("first", "ext4"),
        |rig| rig.publish("first", "ext4", "first", false),
        |rig| {
            rig.node.sh("echo sold >/run/pod/first/entry");
            Ok(())
        },
        |rig| rig.snapshot("moment", "first"),
        |rig| rig.unpublish("first", "first"),
        |rig| rig.unstage("first"),
        |rig| rig.delete("first"),
        |rig| rig.restore("moment", order("second", "ext4", 32)).map(drop),
        |rig| rig.delete_snapshot("moment"),
        |rig| rig.expand("second", 48),
        |rig| rig.stage("second", "ext4"),
    ];
    // The first round only times each call, and the others kill the driver at a share of that time.
    let mut times = [Duration::ZERO; 12];
    let mut cut_short = 0;
    for share in [None, Some(0.3), Some(0.6), Some(0.9)] {
        for (step, time) in steps.iter().zip(&mut times) {
            if let Some(share) = share {
                cut_short += thread::scope(|threads| {
                    let call = threads.spawn(|| step(&rig));
                    thread::sleep(time.mul_f32(share));
                    rig.signal(nix::sys::signal::Signal::SIGKILL);
                    u32::from(call.join().unwrap().is_err())
                });
                rig.kill();
                rig.start();
                step(&rig).unwrap();
            } else {
                let start = Instant::now();
                step(&rig).unwrap();
                *time = start.elapsed();
            }
        }
        rig.mount("second", "ext4");
        assert_eq!(rig.node.read("/run/pod/second/entry"), "sold\n");
        assert!(rig.usage("second").total > 32 * MIB);
        rig.unmount("second");
        rig.delete("second").unwrap();
        assert_eq!((rig.node.mounts("/run/stage"), rig.available().unwrap()), (vec![], 512 * MIB));
    }
    assert!(cut_short > 0);
}

fn a_power_cut_among_calls_leaves_only_whole_volumes(t: &Scope) {
    let mut rig = Rig::alone(t, &[]);
    for round in 0..3 {
        let answered = thread::scope(|threads| {
            let churn = threads.spawn(|| {
                let make = |name: &String| {
                    rig.create(order("source", "ext4", 16))?;
                    rig.snapshot("moment", "source")?;
                    rig.restore("moment", order(name, "ext4", 16))?;
                    rig.expand(name, 17)?;
                    rig.delete_snapshot("moment").and_then(|()| rig.delete("source"))
                };
                (0..).map(|count| format!("v{round}-{count}")).take_while(|it| make(it).is_ok()).collect::<Vec<_>>()
            });
            until("some volumes", || rig.node.path(&format!("{POOL}/volumes/v{round}-1")).exists());
            let mut answered = Vec::new();
            rig.node.cut_power_and(|| answered = churn.join().unwrap());
            answered
        });
        rig.node.power_on();
        rig.start();
        let volumes = rig.volumes();
        assert!(!answered.is_empty() && answered.into_iter().all(|it| volumes.contains(&(it, 17))), "{volumes:?}");
        assert_eq!(
            rig.node.sh(&format!("ls {POOL}/volumes {POOL}/drafts | grep -c '^[^/]'")),
            volumes.len().to_string()
        );
        rig.node.sh(&format!("find {POOL} -name image | xargs -n 1 e2fsck -f -n"));
        volumes.iter().for_each(|(name, _)| rig.delete(name).unwrap());
    }
}
