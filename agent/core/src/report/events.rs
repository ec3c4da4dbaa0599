//! The node's recent events, kept in memory whether or not a cluster hears of them.

use std::collections::VecDeque;

use jiff::Timestamp;

const KEPT: usize = 256;
/// So that one pod whose every failure reads differently does not push the others' events out.
const KEPT_OF_ONE: usize = 32;

super::report! {
    pub struct Event {
        /// `namespace/name`; `None` for the node itself.
        pub pod: Option<String>,
        pub container: Option<String>,
        pub warning: bool,
        pub reason: String,
        pub message: String,
        pub count: u32,
        pub first: Timestamp,
        pub last: Timestamp,
    }
}

/// The one that happened last comes last.
#[derive(Default)]
pub struct Ring(VecDeque<Event>);

impl Ring {
    /// A repeat is only counted.
    pub fn add(&mut self, mut event: Event) {
        let is_same = |it: &Event| {
            (&it.pod, &it.container, &it.reason, &it.message)
                == (&event.pod, &event.container, &event.reason, &event.message)
        };
        if let Some(earlier) = self.0.iter().position(is_same).and_then(|index| self.0.remove(index)) {
            (event.first, event.count) = (earlier.first, earlier.count.saturating_add(event.count));
        }
        let own = || self.0.iter().enumerate().filter(|(_, it)| it.pod == event.pod).map(|(index, _)| index);
        let oldest = if own().count() >= KEPT_OF_ONE { own().next() } else { (self.0.len() >= KEPT).then_some(0) };
        oldest.and_then(|index| self.0.remove(index));
        self.0.push_back(event);
    }

    pub fn all(&self) -> Vec<Event> {
        self.0.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(pod: usize, message: i64) -> Event {
        let at = Timestamp::from_second(message).unwrap();
        let (pod, message) = (Some(pod.to_string()), message.to_string());
        Event { pod, message, count: 1, first: at, last: at, ..Event::default() }
    }

    #[test]
    fn a_repeat_is_counted_and_a_flood_costs_only_its_own_pod() {
        let mut ring = Ring::default();
        ring.add(event(0, 0));
        (0..1000).for_each(|it| ring.add(event(1, it)));
        assert_eq!((ring.0.len(), &ring.0[0]), (1 + KEPT_OF_ONE, &event(0, 0)));
        ring.add(Event { first: Timestamp::MAX, last: Timestamp::MAX, ..event(0, 0) });
        assert_eq!(ring.0.back(), Some(&Event { count: 2, last: Timestamp::MAX, ..event(0, 0) }));
        (2..1000).for_each(|it| ring.add(event(it, 0)));
        assert_eq!((ring.0.len(), &ring.0[0]), (KEPT, &event(1000 - KEPT, 0)));
    }
}
