use super::*;

const DOCS: &str = include_str!("../../../../docs/configuration.md");

fn source(flags: &[&str]) -> Source {
    let matches = <Source as clap::Args>::augment_args(Command::new("hearth"));
    let matches = matches.get_matches_from(["hearth", "--config=/etc/h.toml"].iter().chain(flags));
    <Source as clap::FromArgMatches>::from_arg_matches(&matches).unwrap()
}

fn parse(text: &str) -> Config {
    source(&[]).parse(text).unwrap()
}

fn table(config: &Config) -> serde_json::Value {
    serde_json::to_value(config).unwrap()
}

/// In the default file, `#key = value` is a setting and `# text` a comment.
fn uncommented() -> String {
    DEFAULT
        .lines()
        .filter(|line| !line.starts_with("# "))
        .map(|line| line.trim_start_matches('#').to_owned() + "\n")
        .collect()
}

#[test]
fn the_default_file_and_the_docs_have_every_setting() {
    for setting in SETTINGS {
        let key = setting.key;
        let forms = [format!("{key} = "), format!("[{key}")].map(|form| format!("# {}\n#{form}", setting.help));
        assert!(forms.iter().any(|form| DEFAULT.contains(form)), "hearth.toml lacks:\n{}", forms[0]);
        let flag = setting.flag.map_or(String::new(), |_| format!(", `--{}`", flag_name(key)));
        let applies = format!("{:?}", setting.applies).to_lowercase();
        let row = format!("| `{key}`{flag} | {applies} | {} |", setting.help);
        assert!(DOCS.contains(&row), "configuration.md lacks:\n{row}");
    }
    let gpu = table(&Config::default())["gpu"].take();
    let gpu = gpu.as_object().unwrap();
    for key in gpu.keys() {
        assert!(DEFAULT.contains(&format!("\n#{key} = ")), "hearth.toml lacks gpu.{key}");
        assert!(DOCS.contains(&format!("| `{key}` |")), "configuration.md lacks gpu.{key}");
    }
    assert_eq!(DOCS.matches("\n| `").count(), SETTINGS.len() + gpu.len(), "configuration.md has a key that is gone");
}

#[test]
fn the_default_file_sets_nothing_and_shows_the_real_defaults() {
    assert!(parse(DEFAULT) == Config::default());
    let (shown, defaults) = (table(&toml::from_str(&uncommented()).unwrap()), table(&Config::default()));
    for (key, default) in defaults.as_object().unwrap() {
        if default.is_number() || default.is_boolean() || default.as_str().is_some_and(|text| !text.starts_with('/')) {
            assert_eq!(shown[key], *default, "{key}");
        }
    }
}

#[test]
fn flags_go_before_the_file_and_survive_being_passed_on() {
    let given = source(&["--threads=3", "--models-dir=/a", "--models-dir", "b", "--listen=off"]);
    let config = given.parse("threads = 5\nvram_mib = 7\nmodels_dir = '/c'\nstate_dir = 'state'").unwrap();
    assert_eq!((config.engine().threads, config.vram_mib, config.listen.0), (Some(3), Some(7), None));
    assert_eq!(config.models_dir.0, ["/a".into(), env::current_dir().unwrap().join("b")]);
    assert_eq!(config.state_dir, Path::new("/etc/state"));
    assert_eq!(source(&Vec::from_iter(given.arguments().iter().skip(1).map(String::as_str))).flags, given.flags);
}

#[test]
fn a_model_takes_what_it_lacks_from_the_top_level() {
    let config = parse("context = 100\nkeep_alive = 90\ntop_k = 3\n[models.'a.1']\nkeep_alive = 'forever'\ntop_p = 1");
    let (engine, chat) = (config.engine(), config.chat().unwrap());
    assert_eq!((engine.of("a.1").context, engine.of("a.1").keep_alive), (Some(100), std::time::Duration::MAX));
    assert_eq!(engine.of("b").keep_alive.as_secs(), 90);
    assert_eq!((chat.of("a.1").sampling.top_k, chat.of("a.1").sampling.top_p), (Some(3), Some(1.0)));
    assert_eq!(chat.of("b").sampling.top_p, None);
}

#[test]
fn a_file_from_windows_reads_like_a_clean_one() {
    let clean = "threads = 2\n[aliases]\nfast = 'small'\n";
    assert!(parse(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))) == parse(clean));
}

#[test]
fn errors_give_the_line_and_the_remedy() {
    let cases = [
        ("\n\nvram_mb = 1", "h.toml:3: unknown key `vram_mb`; did you mean `vram_mib`?"),
        ("\u{feff}#\r\nvram-mib = 1\r\n", "h.toml:2: unknown key `vram-mib`; did you mean `vram_mib`?"),
        ("[models.a]\ntemprature = 1", "h.toml:2: unknown key `temprature`; did you mean `temperature`?"),
        ("[gpu]\nhostdriven = true", "h.toml:2: unknown key `hostdriven`; did you mean `host_driven`?"),
        ("[gpu]\nthreads = 2", "h.toml:2: unknown key `threads`; it belongs above the first [table]"),
        ("[models.name-3.1]", "h.toml:1: unknown key `1`; a name with a dot in it needs quotes"),
        ("zzz = 1", "h.toml:1: unknown key `zzz`; `hearth config default` lists the keys"),
        ("#\nlisten =\u{a0} 'off'", "; the line has U+00A0, which is no plain space"),
        ("threads = 0", "h.toml:1: threads: invalid value: integer `0`"),
        ("vram_mib = '7'", "h.toml:1: vram_mib: invalid type: string \"7\", expected a whole number"),
        ("#\ntop_p = 1.5", "h.toml:2: top_p: 1.5 is not between 0 and 1"),
        ("kv = 'q4'", "h.toml:1: kv: unknown variant `q4`, expected `f16` or `q8`"),
        ("top_p = nan", "h.toml:1: top_p: NaN is not between 0 and 1"),
        ("keep_alive = -1", "h.toml:1: keep_alive: \"-1\" is not a length of time"),
        ("listen = '8080'", "h.toml:1: listen: \"8080\" is not an IP address and port"),
        ("api_keys = ['']", "h.toml:1: api_keys: a key is a string"),
        ("listen = '0.0.0.0:1'\nadmin_key = 'a'", "set `api_keys`"),
        ("models_dir = []", "needs at least one folder"),
        ("template = 'absent.jinja'", "cannot read the `template` /etc/absent.jinja"),
    ];
    for (text, expected) in cases {
        let error = source(&[]).parse(text).err().expect(text).to_string();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn secrets_are_never_repeated() {
    for text in ["api_keys = hunter2", "admin_key = 'hunter2 x'", "api_key = 'hunter2'", "api_keys = [['hunter2']]"] {
        assert!(!source(&[]).parse(text).err().unwrap().to_string().contains("hunter2"), "{text}");
    }
    assert!(!table(&parse("api_keys = 'hunter2'\nadmin_key = 'hunter2'")).to_string().contains("hunter2"));
}

#[test]
fn a_damaged_file_is_accepted_or_refused_at_one_of_its_lines() {
    let (mut random, source) = (fastrand::Rng::with_seed(1), source(&[]));
    let whole: Vec<char> = uncommented()
        .lines()
        .filter(|line| !line.starts_with("template"))
        .flat_map(|line| line.chars().chain(['\n']))
        .collect();
    for _ in 0..300 {
        let mut damaged = whole.clone();
        for _ in 0..random.usize(1..4) {
            damaged[random.usize(..whole.len())] =
                random.choice("\n\"[].=-9é你`\0".chars().collect::<Vec<_>>()).unwrap();
        }
        let text = String::from_iter(damaged);
        if let Some(place) =
            source.parse(&text).err().and_then(|error| Some(error.to_string().strip_prefix("/etc/h.toml:")?.to_owned()))
        {
            let line: usize = place.split(':').next().unwrap().parse().expect(&place);
            assert!(line <= text.lines().count() + 1, "{place}");
        }
    }
}
