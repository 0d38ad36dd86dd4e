//! The limits on a template, which comes from a downloaded file.

use super::*;
use crate::prompt::jinja::Template;

fn render(source: &str) -> Result<String> {
    Template::new(source)?.render(&Default::default(), 100_000)
}

#[test]
fn a_runaway_template_is_stopped() {
    let grow = |start: &str, step: &str, times: usize, end: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}\
             {{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}{end}"
        )
    };
    for template in [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% set x = 'x' * 99999 %}{% endfor %}{% endfor %}"
            .into(),
        grow("'x'", "ns.x ~ ns.x", 64, "{{ ns.x }}"),
        format!("{{% set x = 'x' * 999999 %}}{}", "{% set x = [x, x] %}".repeat(64) + "{{ x | tojson }}"),
        grow("[]", "[ns.x]", 99999, ""),
        grow("0", "ns", 999, "{{ ns }}"),
        format!("{{{{ {}[] }}}}", "x+".repeat(2000)),
        format!("{{{{ {}1{} }}}}", "(".repeat(9999), ")".repeat(9999)),
        "{% if %}".into(),
    ] {
        let model = Model::with_template(&template);
        assert!(model.refusal(request(hello())).contains("chat template"));
        assert!(model.prepare(Request { input: Input::Text("hi".into()), ..Request::default() }).is_ok());
    }
}

/// Each would take gigabytes or minutes, were it paid for afterwards.
#[test]
fn nothing_huge_is_made() {
    let expressions = [
        "'x' * 99999999999",
        "[0] * 99999999999",
        "[s] * 99999",
        "s.replace('x', s)",
        "s | replace('x', s)",
        "s.join(s)",
        "s | join(s)",
        "s.strip('y' * 999999 ~ 'x')",
        "s.split('x') | length",
        "'{:>99999999999}'.format(1)",
        "('{0}' * 99999).format(s)",
        "'%99999999999s' | format(1)",
        "s | indent(99999999999, true)",
        "[0] | batch(9999, s)",
        "range(9999) | map('attr', 'a') | map('default', s)",
        "strftime_now('%255Y' * 99999)",
        "s * 2",
    ];
    let doublings =
        ["[x, x]", "(x, x)", "x, x", "{1: x, 2: x}", "dict(a=x, b=x)", "x + x", "x | chain(x)", "x | zip(x)"];
    let doubled = doublings.map(|twice| format!("{{% set x = {twice} %}}").repeat(30) + "{{ x ~ '' }}");
    let filled = (0..999).map(|n| format!("{{% set ns.a{n} = s %}}")).collect::<String>() + "{{ ns | length }}";
    let grown = "{% set x = [ns] * 9999 %}{% set ns.a = s %}{{ x }}".into();
    let printed = expressions.map(|expression| format!("{{{{ {expression} }}}}"));
    for body in printed.into_iter().chain(doubled).chain([filled, grown]) {
        let start = "{% set s = 'x' * 999999 %}{% set x = [s] %}{% set ns = namespace() %}";
        let refusal = render(&format!("{start}{body}")).expect_err(&body).to_string();
        assert!(!refusal.contains("not valid"), "{body}: {refusal}");
    }
}

#[test]
fn weighing_changes_no_result() {
    let start = "{% set a, b = 2, 3 %}{% set ns = namespace(x=0) %}{% macro m(x=[1]) %}{{ x[0] }}{% endmacro %}";
    for (body, text) in [
        ("{{ -a + b }} {{ (a + b) * -a }} {{ a * (a + b) + b }} {{ a - b * a }} {{ 7 - a + b }}", "1 -10 13 -4 8"),
        ("{{ (-a, not a)[0] }} {{ [a, b][1] }} {{ {'k': a}.k }} {{ (() + (a,)) | length }}", "-2 3 2 1"),
        (
            "{{ a not in [b] and a < b < 4 }} {{ not a == b }} {{ a is in [a] }} {{ a is ne m() }}",
            "True True True True",
        ),
        ("{% set ns.x = not a and b %}{{ ns.x }}{% set t = -a, b %}{{ t[0] }}", "False-2"),
        ("{% for k, v in [(a, b)] if k != v %}é{{- m([k]) -}} é{% endfor %}", "é2é"),
        ("{% filter upper %}{{ 'a,' | lines | first | split(',') | map('upper') | join }}{% endfilter %}", "A"),
    ] {
        assert_eq!(render(&format!("{start}{body}")).unwrap(), text, "{body}");
    }
}
