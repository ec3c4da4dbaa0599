//! Runs suites as `cargo test` would, but inside one set of namespaces.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};

use libtest_mimic::{Arguments, Failed, Trial};

use crate::parts::Agent;
use crate::scope::Scope;
use crate::world;

/// Tests mostly wait, so more run at once than there are cores.
const AT_ONCE: usize = 6;

thread_local! {
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// One test, as [`suite!`](crate::suite) makes it.
pub struct Test {
    pub name: String,
    pub run: fn(&Scope),
    /// False where it shows something that holdfast does and the kubelet does not.
    pub kubelet_passes: bool,
}

/// Lists a file's tests, each a `fn(&Scope)`; one that is left out is dead code, which the lints refuse.
/// Those after `; holdfast_only:` do not run when the kubelet is the agent.
#[macro_export]
macro_rules! suite {
    ($($shared:ident),* $(,)? $(; holdfast_only: $($own:ident),* $(,)?)?) => {
        pub fn tests() -> Vec<$crate::runner::Test> {
            let suite = module_path!().split_once("::").unwrap_or_default().1;
            let test = |name, run, kubelet_passes| {
                $crate::runner::Test { name: format!("{suite}::{name}"), run, kubelet_passes }
            };
            vec![$(test(stringify!($shared), $shared as fn(&$crate::scope::Scope), true),)*
                 $($(test(stringify!($own), $own as fn(&$crate::scope::Scope), false),)*)?]
        }
    };
}

/// Runs the tests that the command line selects, and exits. Commas part the alternatives of a filter.
pub fn main(tests: impl IntoIterator<Item = Test>) -> ! {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(AT_ONCE);
    let on_kubelet = Agent::chosen() == Agent::Kubelet;
    let alternatives = arguments.filter.take_if(|filter| filter.contains(','));
    let trials: Vec<_> = (tests.into_iter())
        .filter(|test| alternatives.as_ref().is_none_or(|all| all.split(',').any(|part| test.name.contains(part))))
        .filter(|test| test.kubelet_passes || !on_kubelet)
        .map(|test| Trial::test(test.name.clone(), move || attempt(&test)))
        .collect();
    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        world::enter();
    }
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        // Only a test's first panic is its cause. A later one may end the run, and one in a double's thread has nowhere
        // to go but the terminal.
        let earlier = PANIC.with_borrow_mut(|first| first.clone().or_else(|| first.replace(panic.to_string())));
        if earlier.is_some() || std::thread::current().name() == Some(crate::doubles::THREAD) {
            earlier.inspect(|it| eprintln!("{it}"));
            print(panic);
        }
    }));
    libtest_mimic::run(&arguments, trials).exit()
}

/// The runner tells of failures only at its end, so each is also written to the run's folder at once.
fn attempt(test: &Test) -> Result<(), Failed> {
    PANIC.take();
    let scope = Scope::default();
    panic::catch_unwind(AssertUnwindSafe(|| (test.run)(&scope))).map_err(|_| {
        let report = format!("{}\n{}", PANIC.take().unwrap_or_default(), scope.evidence());
        let _ = std::fs::write(world::folder().join(format!("failed-{}.log", test.name)), &report);
        report.into()
    })
}
