//! What a trace says of a collective: on its kernel, on the operator around its launch as with
//! ROCm, or in older traces only in a label.

use std::sync::Arc;

use profd_capture::model::Collective;
use profd_frameworks::arguments;
use profd_frameworks::known::pytorch;

use super::rows::CollectiveTexts;

pub fn described(values: CollectiveTexts, texts: &[Arc<str>]) -> Arc<Collective> {
    let [name, input, output, size, element_type, group, ranks, bytes] =
        values.map(|text| texts[text as usize].clone());
    let elements = [input, output].map(|count| count.parse::<u64>().ok());
    let larger = elements[0].max(elements[1]);
    Arc::new(Collective {
        name,
        group,
        ranks,
        size: size.parse().unwrap_or(0),
        bytes: (bytes.parse().ok())
            .or_else(|| larger?.checked_mul(pytorch::element_bytes(&element_type)?)),
        elements,
        element_type,
    })
}

/// A label such as `nccl:all_reduce` has the shape of the input, but does not name the group.
pub fn labelled(label: &str, shapes: &str, types: &str) -> Option<Arc<Collective>> {
    let name = label
        .strip_prefix(pytorch::COLLECTIVE_LABEL)?
        .split(' ')
        .next()?;
    let input_bytes = || match (&arguments::items(shapes)[..], &arguments::items(types)[..]) {
        ([shape], [element_type]) => (arguments::numbers(shape)?.into_iter())
            .try_fold(pytorch::element_bytes(element_type)?, u64::checked_mul),
        _ => None,
    };
    Some(Arc::new(Collective {
        name: name.into(),
        // A gather's output is larger than its input, by the unknown number of ranks.
        bytes: input_bytes().filter(|_| !name.contains("gather")),
        ..Collective::default()
    }))
}
