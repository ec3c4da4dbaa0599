//! The node's recent events, kept in memory whether or not a cluster hears of them.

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

/// The one that happened last comes last. All texts share one block of memory: each in its own, the events of a burst would
/// keep pages all over the heap that the burst needed.
#[derive(Default)]
pub struct Ring {
    entries: Vec<Entry>,
    texts: String,
}

struct Entry {
    /// Of its pod, container, reason and message, which follow the entry before it in `texts`.
    lengths: [usize; 4],
    warning: bool,
    count: u32,
    first: Timestamp,
    last: Timestamp,
}

impl Ring {
    /// A repeat is only counted.
    pub fn add(&mut self, event: Event) {
        let Event { ref pod, ref container, warning, ref reason, ref message, mut count, mut first, last } = event;
        let texts = [pod.as_deref().unwrap_or_default(), container.as_deref().unwrap_or_default(), reason, message];
        let same = self.texts().position(|it| it == texts);
        if let Some(earlier) = same.map(|index| self.remove(index)) {
            (first, count) = (earlier.first, earlier.count.saturating_add(count));
        }
        let own = || self.texts().enumerate().filter(|(_, it)| it[0] == texts[0]).map(|(index, _)| index);
        let is_full = self.entries.len() >= KEPT;
        if let Some(oldest) = if own().count() >= KEPT_OF_ONE { own().next() } else { is_full.then_some(0) } {
            self.remove(oldest);
        }
        self.texts.extend(texts);
        self.entries.push(Entry { lengths: texts.map(str::len), warning, count, first, last });
    }

    pub fn all(&self) -> Vec<Event> {
        let named = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let event =
            |(&Entry { warning, count, first, last, .. }, [pod, container, reason, message]): (_, [&str; 4])| {
                let pod = named(pod);
                let container = named(container);
                Event { pod, container, warning, reason: reason.into(), message: message.into(), count, first, last }
            };
        self.entries.iter().zip(self.texts()).map(event).collect()
    }

    fn texts(&self) -> impl Iterator<Item = [&str; 4]> {
        let mut end = 0;
        self.entries.iter().map(move |entry| {
            entry.lengths.map(|length| {
                end += length;
                &self.texts[end - length..end]
            })
        })
    }

    fn remove(&mut self, index: usize) -> Entry {
        let start: usize = self.entries[..index].iter().flat_map(|it| it.lengths).sum();
        let entry = self.entries.remove(index);
        self.texts.drain(start..start + entry.lengths.iter().sum::<usize>());
        entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(pod: usize, message: i64) -> Event {
        let at = Timestamp::from_second(message).unwrap();
        let pod = Some(pod.to_string());
        let message = message.to_string();
        Event { pod, message, count: 1, first: at, last: at, ..Event::default() }
    }

    #[test]
    fn every_field_reads_back_after_an_event_before_it_has_gone() {
        let full = Event { container: Some("ü".into()), warning: true, reason: "Größe".into(), ..event(1, 7) };
        let of_node = Event { pod: None, message: "é\0\n".into(), ..event(0, 0) };
        let mut ring = Ring::default();
        [&of_node, &full, &of_node].into_iter().for_each(|it| ring.add(it.clone()));
        assert_eq!(ring.all(), [full, Event { count: 2, ..of_node }]);
    }

    #[test]
    fn a_repeat_is_counted_and_a_flood_costs_only_its_own_pod() {
        let mut ring = Ring::default();
        ring.add(event(0, 0));
        (0..1000).for_each(|it| ring.add(event(1, it)));
        assert_eq!((ring.all().len(), &ring.all()[0]), (1 + KEPT_OF_ONE, &event(0, 0)));
        ring.add(Event { first: Timestamp::MAX, last: Timestamp::MAX, ..event(0, 0) });
        assert_eq!(ring.all().last(), Some(&Event { count: 2, last: Timestamp::MAX, ..event(0, 0) }));
        (2..1000).for_each(|it| ring.add(event(it, 0)));
        assert_eq!((ring.all().len(), &ring.all()[0]), (KEPT, &event(1000 - KEPT, 0)));
    }
}
