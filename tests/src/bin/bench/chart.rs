//! The chart of `docs/reference/performance.md`.

use crate::samples::short;

const LEFT: f64 = 250.0;
/// The length of the kubelet's bar.
const WHOLE: f64 = 420.0;
const STEP: usize = 24;

/// One bar for each share of the kubelet's figure, in SVG.
pub fn bars(shares: &[(&str, f64)]) -> String {
    let bar = |(index, (title, share)): (usize, &(&str, f64))| {
        let top = 40 + index * STEP;
        let length = (share.min(1.0) * WHOLE).max(1.0);
        format!(
            r##"<text x="{0}" y="{1}" text-anchor="end">{title}</text>
<rect x="{LEFT}" y="{top}" width="{WHOLE}" height="16" fill="#e3e3e3"/>
<rect x="{LEFT}" y="{top}" width="{length:.1}" height="16" fill="#1f6f8b"/>
<text x="{2:.1}" y="{1}">{3}</text>
"##,
            LEFT - 8.0,
            top + 13,
            LEFT + length + 6.0,
            short(*share)
        )
    };
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{LEFT}" y="24" font-weight="bold">holdfast as a share of the kubelet; shorter is better</text>
{}</svg>
"##,
        48 + shares.len() * STEP,
        shares.iter().enumerate().map(bar).collect::<String>()
    )
}
