//! The volume planner, driven together with the real pod planner against a model of a node.

use proptest::prelude::*;

use super::*;
use crate::pod::plan::{self as pods, Goal};
use crate::pod::simulation::{Fate, Runtime, any_fate, any_runtime, seeded};
use crate::volume::csi::Csi;
use crate::volume::driven::Detail;

const PODS: usize = 3;

fn uid(pod: usize) -> PodUid {
    pod.to_string().as_str().into()
}

fn entry(id: &VolumeId) -> String {
    id.unique_names().remove(0)
}

fn csi(volume: usize) -> Arc<Driven> {
    let id = VolumeId::Csi(CsiId { driver: "d".into(), handle: volume.to_string(), form: Form::Files });
    let (attributes, pod_info, stage_secrets, publish_secrets, group) = Default::default();
    let expand_secrets = Ok(Default::default());
    let republish = volume == 1;
    let growth = None;
    let detail = Csi { attributes, pod_info, stage_secrets, publish_secrets, expand_secrets, group, republish, growth };
    let attach = if volume == 0 { Attach::ByController(entry(&id), Ok(Default::default())) } else { Attach::Never };
    let (access, fs_type, mount_options, read_only, is_device, ownership) = Default::default();
    Arc::new(Driven {
        id,
        attach,
        access,
        fs_type,
        mount_options,
        label: None,
        read_only,
        is_device,
        ownership,
        doubt: None,
        detail: Detail::Csi(detail.into()),
    })
}

/// A pod's want of a volume that `edit` has changed.
fn want_of(pod: usize, volume: usize, edit: impl FnOnce(&mut Driven, &mut Csi)) -> Demand {
    let mut driven = (*csi(volume)).clone();
    let mut want = wants(pod).remove(0);
    let mut detail = driven.csi().unwrap().clone();
    edit(&mut driven, &mut detail);
    want.source = Ok(Source::Driven(Driven { detail: Detail::Csi(detail.into()), ..driven }.into()));
    Demand::Needs(vec![want])
}

/// Carries out all that is planned, and returns how many steps that took.
fn settle(state: &mut State) -> usize {
    let steps = state.plan(|_| true);
    steps.iter().for_each(|step| (state.begin(step), state.finish(step, true)).1);
    if steps.is_empty() { 0 } else { steps.len() + settle(state) }
}

/// Each pod has a local volume, volume 0, which all share and which is attached, and one of its own.
fn wants(pod: usize) -> Vec<Want> {
    let want = |kind, name: String, source| Want {
        volume: name.clone(),
        slot: Some(Slot::folder(&uid(pod), kind, &name)),
        source: Ok(source),
    };
    let claims = [0, pod + 1].map(|volume| want(Kind::Csi, volume.to_string(), Source::Driven(csi(volume))));
    claims.into_iter().chain([want(Kind::Secret, "local".into(), Source::Local(Arc::default()))]).collect()
}

fn volume_of(want: &Want) -> Option<VolumeId> {
    if let Ok(Source::Driven(csi)) = &want.source { Some(csi.id.clone()) } else { None }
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
        let state = State::default();
        let under_way = Vec::new();
        let mut node =
            Self { pods, state, under_way, mounted: BTreeMap::new(), staged: BTreeSet::new(), listed: BTreeSet::new() };
        for ((pod, want), trace) in
            (0..PODS).flat_map(|pod| wants(pod).into_iter().map(move |it| (pod, it))).zip(traces)
        {
            let trace = if node.is_running(&uid(pod)) { (*trace).max(2) } else { *trace };
            let slot = want.slot.clone().unwrap();
            let volume = volume_of(&want);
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
                node.listed.extend(volume.iter().filter(|id| **id == csi(0).id).map(entry));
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
            !self.staged.contains(&attached) || self.listed.contains(&entry(&attached)),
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
            Step::Republish(slot, _) | Step::Expand(slot, ..) => {
                assert!(self.mounted.contains_key(slot), "tended while not mounted");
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
    let mut state = State::default();
    let mut want = wants(0).pop().unwrap();
    want.source = Err(Blocker::failed("secret \"login\" not found"));
    state.demands.insert(uid(0), Demand::Needs(vec![want.clone()]));
    assert_eq!(
        state.standing(&uid(0), |_| None),
        Err(Blocker::failed("secret \"login\" not found").within("volume \"local\""))
    );
    state.finish(&Step::Fill(want.slot.unwrap(), Arc::default()), true);
    assert_eq!((state.standing(&uid(0), |_| None), state.plan(|_| true)), (Ok(()), Vec::new()));
}

#[test]
fn nothing_is_unstaged_while_a_mount_has_lost_its_record() {
    let mut state = State::default();
    let slot = wants(0)[0].slot.clone().unwrap();
    state.actual.stages.insert(csi(0).id.clone(), Progress::Done);
    assert_eq!(state.plan(|_| true), [Step::Unstage(csi(0).id.clone())]);
    state.actual.mounts.insert(slot, Mount { progress: Progress::Uncertain, volume: None, content: None });
    assert_eq!(state.plan(|_| true), []);
}

#[test]
fn a_volume_for_one_pod_goes_to_the_next_only_after_the_first() {
    let mut state = State::default();
    let want = |pod| want_of(pod, 2, |it, _| it.access = AccessMode::ReadWriteOncePod);
    state.demand(&uid(0), want(0));
    state.demand(&uid(1), want(1));
    settle(&mut state);
    let met = |state: &State| [0, 1].map(|pod| state.standing(&uid(pod), |_| None).is_ok());
    assert_eq!((met(&state), state.actual.mounts.len()), ([true, false], 1));
    state.demand(&uid(0), Demand::Released);
    assert_eq!((settle(&mut state), met(&state)), (2, [true, true]));
}

#[test]
fn a_volume_is_republished_for_a_new_token_and_with_time_and_serves_meanwhile() {
    let mut state = State::default();
    let want = |token: &str| want_of(0, 1, |_, it| it.pod_info.extend([("token".into(), token.into())]));
    state.demand(&uid(0), want("a"));
    assert_eq!((settle(&mut state), state.republishes()), (2, true));
    state.demand(&uid(0), want("b"));
    let step = state.plan(|_| true).remove(0);
    state.begin(&step);
    state.finish(&step, false);
    assert_eq!((step.aim(), state.standing(&uid(0), |_| None), settle(&mut state)), (Aim::Tend, Ok(()), 1));
    state.age();
    assert_eq!(settle(&mut state), 1);
}

#[test]
fn a_volume_grows_once_for_each_size_and_a_start_waits_only_for_the_first_try() {
    let mut state = State::default();
    let growth = |size, is_awaited| Growth {
        claim: crate::pod::fixture::name("c"),
        size: Quantity::from_value(size),
        is_awaited,
    };
    let want = |size, is_awaited| want_of(0, 2, |_, it| it.growth = Some(growth(size, is_awaited)));
    state.demand(&uid(0), want(1, false));
    assert_eq!(settle(&mut state), 2);
    for (size, is_awaited) in [(2, false), (3, true)] {
        state.demand(&uid(0), want(size, is_awaited));
        assert!(state.standing(&uid(0), |_| None).is_err());
        assert_eq!(state.standing(&uid(0), |_| Some(Blocker::failed("full"))), Ok(()));
        assert_eq!(settle(&mut state), 1);
    }
    state.demand(&uid(0), want(4, true));
    state.offline = true;
    assert_eq!((settle(&mut state), state.standing(&uid(0), |_| None)), (0, Ok(())));
}
