//! Dicts, attributes and deques, read from each build of CPython.

use profd_unwind::python::{Entries, Objects};

use crate::python::{Recorder, for_each_build, number};

/// Each string key with its value, if that is a number.
fn read(objects: &Objects<'_, Recorder>, entries: Option<Entries>) -> Vec<(String, Option<f64>)> {
    let entry = |(key, value)| Some((objects.text(key)?.to_string(), objects.number(value)));
    entries.unwrap().into_iter().filter_map(entry).collect()
}

fn fields(numbers: impl IntoIterator<Item = u32>) -> Vec<(String, Option<f64>)> {
    let field = |number| (format!("field{number}"), Some(f64::from(number) * 1000.0));
    numbers.into_iter().map(field).collect()
}

#[test]
fn objects_have_what_python_put_into_them() {
    for_each_build(|python, facts, layout, memory| {
        let objects = Objects {
            memory: &memory,
            layout,
        };
        let at = |name: &str| number(&facts["objects"][name]);
        let attributes = |name| read(&objects, objects.attributes(at(name)));
        assert_eq!(attributes("shared"), fields(0..3), "{python}");
        assert_eq!(attributes("asked"), fields(0..3), "{python}");
        assert_eq!(attributes("large"), fields(0..70), "{python}");
        assert_eq!(attributes("thinned"), fields([0, 2]), "{python}");
        assert_eq!(objects.attributes(at("slotted")), None, "{python}");
        assert_eq!(attributes("main")[0].0, "__name__", "{python}");
        assert_eq!(objects.class_name(at("large")).unwrap(), "Plain");

        assert_eq!(
            read(&objects, objects.entries(at("ordered"))),
            fields(0..400),
            "{python}"
        );
        let mixed = [
            ("é", Some(1.5)),
            ("big", Some(1_798_684_706_067_848.0)),
            ("negative", None),
            ("none", None),
        ];
        let mixed = mixed.map(|(key, value)| (key.to_owned(), value));
        assert_eq!(
            read(&objects, objects.entries(at("mixed"))),
            mixed,
            "{python}"
        );
        assert_eq!(objects.entries(at("queue")), None);

        let newest = objects.newest(at("queue"), 200).unwrap().into_iter();
        let newest = Vec::from_iter(newest.map(|item| objects.number(item).unwrap() as u32));
        assert_eq!(newest, Vec::from_iter((900..1000).rev()), "{python}");
        assert_eq!(
            objects.modules(number(&facts["runtime"])),
            Some(at("modules")),
            "{python}"
        );
    });
}
