//! The volume planner, driven together with the real pod planner against a model of a node.

use proptest::prelude::*;

use super::*;
use crate::pod::plan::{self as pods, Goal};
use crate::pod::simulation::{Fate, Runtime, any_fate, any_runtime, seeded};
use crate::volume::want::Kind;

const PODS: usize = 3;

fn uid(pod: usize) -> PodUid {
    pod.to_string().as_str().into()
}

fn csi(volume: usize) -> Arc<Csi> {
    let id = VolumeId { driver: "d".into(), handle: volume.to_string() };
    Arc::new(Csi { id, attachment: (volume == 0).then(|| Ok(Default::default())), ..Csi::default() })
}

/// Each pod has a local volume, volume 0, which all share and which is attached, and one of its own.
fn wants(pod: usize) -> Vec<Want> {
    let want = |kind, name: String, source| Want {
        volume: name.clone(),
        slot: Some(Slot { pod: uid(pod), kind, name }),
        source: Ok(source),
    };
    let claims = [0, pod + 1].map(|volume| want(Kind::Csi, volume.to_string(), Source::Csi(csi(volume))));
    claims.into_iter().chain([want(Kind::Secret, "local".into(), Source::Local(Arc::default()))]).collect()
}

fn volume_of(want: &Want) -> Option<VolumeId> {
    if let Ok(Source::Csi(csi)) = &want.source { Some(csi.id.clone()) } else { None }
}

#[derive(Debug)]
struct Node {
    pods: Vec<(Runtime, Goal)>,
    state: State,
    under_way: Vec<Step>,
    /// What is really there, whatever the reconciler believes.
    mounted: BTreeMap<Slot, Option<VolumeId>>,
    staged: BTreeSet<VolumeId>,
    /// The API server's `volumesInUse`.
    listed: BTreeSet<String>,
}

#[derive(Clone, Debug)]
enum Event {
    Worker(usize, Fate),
    Plan,
    Finish(usize, Fate),
    Report(Fate),
    Delete(usize),
    Restart,
    Reboot,
}

fn any_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => (0..PODS, any_fate()).prop_map(|(pod, fate)| Event::Worker(pod, fate)),
        5 => Just(Event::Plan),
        8 => (0..9_usize, any_fate()).prop_map(|(step, fate)| Event::Finish(step, fate)),
        2 => any_fate().prop_map(Event::Report),
        1 => prop_oneof![(0..PODS).prop_map(Event::Delete), Just(Event::Restart), Just(Event::Reboot)],
    ]
}

impl Node {
    /// For each pod and volume, `traces` is 0 for nothing, 1 for a bare record, 2 for an unconfirmed mount
    /// and 3 for a confirmed one. What a running container uses is always mounted.
    fn new(runtimes: Vec<Runtime>, traces: &[u8]) -> Self {
        let pods: Vec<_> = runtimes.into_iter().map(|it| (it, Goal::Run)).collect();
        let (state, under_way) = (State::default(), Vec::new());
        let mut node =
            Self { pods, state, under_way, mounted: BTreeMap::new(), staged: BTreeSet::new(), listed: BTreeSet::new() };
        for ((pod, want), trace) in
            (0..PODS).flat_map(|pod| wants(pod).into_iter().map(move |it| (pod, it))).zip(traces)
        {
            let trace = if node.is_running(&uid(pod)) { (*trace).max(2) } else { *trace };
            let (slot, volume) = (want.slot.clone().unwrap(), volume_of(&want));
            if trace > 0 {
                let progress = if trace == 3 { Progress::Done } else { Progress::Uncertain };
                node.state
                    .actual
                    .mounts
                    .insert(slot.clone(), Mount { progress, volume: volume.clone(), content: None });
                node.state.actual.stages.extend(volume.clone().map(|id| (id, Progress::Uncertain)));
            }
            if trace > 1 {
                node.mounted.insert(slot, volume.clone());
                node.listed.extend(volume.iter().filter(|id| id.handle == "0").map(VolumeId::unique_name));
                node.staged.extend(volume);
            }
        }
        node
    }

    fn is_running(&self, pod: &PodUid) -> bool {
        self.pods[pod.as_str().parse::<usize>().unwrap()].0.held.runs.iter().any(|it| it.is_live())
    }

    fn happen(&mut self, event: &Event) {
        match *event {
            Event::Worker(pod, fate) => self.work(pod, fate),
            Event::Plan => {
                for step in self.state.plan(|_| true) {
                    assert!(self.under_way.iter().all(|it| it.lane() != step.lane()), "two operations on one volume");
                    self.state.begin(&step);
                    self.under_way.push(step);
                }
            }
            Event::Finish(index, fate) if !self.under_way.is_empty() => {
                let step = self.under_way.remove(index % self.under_way.len());
                if fate != Fate::Fails {
                    self.carry_out(&step);
                }
                self.state.finish(&step, fate == Fate::Succeeds);
            }
            Event::Finish(..) => {}
            Event::Report(fate) => {
                let in_use = self.state.in_use(&self.listed);
                self.state.announced.retain(|name| in_use.contains(name));
                self.listed = if fate == Fate::Fails { self.listed.clone() } else { in_use };
                if fate == Fate::Succeeds {
                    self.state.announced = self.listed.clone();
                }
            }
            Event::Delete(pod) => self.pods[pod].1 = Goal::Remove,
            // Calls under way land all the same. Only the records are remembered.
            Event::Restart => {
                std::mem::take(&mut self.under_way).iter().for_each(|step| self.carry_out(step));
                self.state = State { actual: self.state.actual.clone(), ..State::default() };
            }
            Event::Reboot => {
                self.happen(&Event::Restart);
                (self.mounted, self.staged) = Default::default();
                self.state.actual.mounts.values_mut().for_each(|it| it.progress = Progress::Uncertain);
                self.state.actual.stages.values_mut().for_each(|it| *it = Progress::Uncertain);
                for (runtime, _) in &mut self.pods {
                    runtime.held.sandboxes.iter_mut().for_each(|it| (it.ready, it.released) = (false, false));
                    runtime.held.runs.iter_mut().for_each(|it| it.state = crate::pod::fixture::exited(255));
                }
            }
        }
        let attached = csi(0).id.clone();
        assert!(
            !self.staged.contains(&attached) || self.listed.contains(&attached.unique_name()),
            "free to detach while staged"
        );
    }

    /// One pass of a pod's worker.
    fn work(&mut self, pod: usize, fate: Fate) {
        let (runtime, goal) = &mut self.pods[pod];
        runtime.wait();
        let plan = runtime.plan(*goal);
        if plan.release {
            self.state.demands.insert(uid(pod), Demand::Released);
        } else if *goal == Goal::Run && pods::outcome(&runtime.pod, &runtime.held).is_none() {
            self.state.demands.insert(uid(pod), Demand::Needs(wants(pod)));
        }
        for step in &plan.steps {
            if matches!(step, pods::Step::Start { .. } | pods::Step::RunSandbox { .. }) {
                if self.state.standing(&uid(pod), |_| None).is_err() {
                    continue;
                }
                assert!(
                    wants(pod).iter().all(|it| self.mounted.contains_key(it.slot.as_ref().unwrap())),
                    "started without a volume"
                );
            }
            runtime.apply(step, fate);
        }
    }

    fn carry_out(&mut self, step: &Step) {
        match step {
            Step::Fill(slot, _) => drop(self.mounted.insert(slot.clone(), None)),
            Step::Stage(csi) => self.staged.extend([csi.id.clone()]),
            Step::Publish(slot, csi) => {
                assert!(self.staged.contains(&csi.id), "published before it was staged");
                self.mounted.insert(slot.clone(), Some(csi.id.clone()));
            }
            Step::Undo(slot, _) => {
                assert!(!self.is_running(&slot.pod), "unmounted under a running container");
                self.mounted.remove(slot);
            }
            Step::Unstage(id) => {
                assert!(self.mounted.values().all(|it| it.as_ref() != Some(id)), "unstaged while published");
                self.staged.remove(id);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// The model panics at any step that would do harm, so each case also proves that none is planned.
    #[test]
    fn volumes_converge_from_any_state_and_never_leave_a_running_container(
        runtimes in prop::collection::vec(any_runtime(), PODS),
        traces in prop::collection::vec(0..4_u8, PODS * 3),
        events in prop::collection::vec(any_event(), 0..120),
    ) {
        let mut node = Node::new(runtimes, &traces);
        events.iter().for_each(|event| node.happen(event));
        for _ in 0..24 {
            (0..PODS).for_each(|pod| node.happen(&Event::Worker(pod, Fate::Succeeds)));
            node.happen(&Event::Report(Fate::Succeeds));
            node.happen(&Event::Plan);
            while !node.under_way.is_empty() {
                node.happen(&Event::Finish(0, Fate::Succeeds));
            }
        }
        let running: Vec<usize> = (0..PODS).filter(|pod| !node.pods[*pod].0.plan(node.pods[*pod].1).release).collect();
        let wanted: Vec<Want> = running.iter().flat_map(|pod| wants(*pod)).collect();
        prop_assert!(running.iter().all(|pod| node.is_running(&uid(*pod))));
        prop_assert_eq!(&node.mounted, &wanted.iter().map(|it| (it.slot.clone().unwrap(), volume_of(it))).collect());
        prop_assert_eq!(&node.staged, &wanted.iter().filter_map(volume_of).collect());
        prop_assert_eq!(node.state.actual.mounts.len(), node.mounted.len());
        prop_assert_eq!(node.state.actual.stages.len(), node.staged.len());
        prop_assert_eq!(node.listed.len(), usize::from(!running.is_empty()));
        prop_assert_eq!(node.state.plan(|_| true), []);
    }
}

#[test]
fn a_volume_whose_source_has_gone_stays_in_place_and_holds_nothing_up() {
    let (mut state, mut want) = (State::default(), wants(0).pop().unwrap());
    want.source = Err(Lack::Fault("secret \"login\" not found".into()));
    state.demands.insert(uid(0), Demand::Needs(vec![want.clone()]));
    assert_eq!(
        state.standing(&uid(0), |_| None),
        Err(Lack::Fault("volume \"local\": secret \"login\" not found".into()))
    );
    state.finish(&Step::Fill(want.slot.unwrap(), Arc::default()), true);
    assert_eq!((state.standing(&uid(0), |_| None), state.plan(|_| true)), (Ok(()), Vec::new()));
}

#[test]
fn nothing_is_unstaged_while_a_mount_has_lost_its_record() {
    let (mut state, slot) = (State::default(), wants(0)[0].slot.clone().unwrap());
    state.actual.stages.insert(csi(0).id.clone(), Progress::Done);
    assert_eq!(state.plan(|_| true), [Step::Unstage(csi(0).id.clone())]);
    state.actual.mounts.insert(slot, Mount { progress: Progress::Uncertain, volume: None, content: None });
    assert_eq!(state.plan(|_| true), []);
}
