//! The frames that stand for a model's layers.
//!
//! A recording names a layer by its model and its path, and then its class. A trace has no paths, and
//! numbers the modules of each class:
//!
//! ```text
//! nn.Module: GPT;nn.Module: GPT.blocks.3 (Block);nn.Module: GPT.blocks.3.mlp (MLP)
//! nn.Module: GPT_0;nn.Module: Block_3;nn.Module: MLP_3
//! ```

use profd_capture::model::{Frame, FrameKind};

use crate::known::pytorch::MODULE_LABEL;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layer {
    /// The outermost module, by its class. A second one of that class is `GPT#2`.
    pub model: String,
    /// As `named_modules()` gives it, so it is empty for the model itself.
    pub path: String,
    pub class: String,
}

impl Layer {
    pub fn frame(&self) -> Frame {
        let Self { model, path, class } = self;
        let name = match path.is_empty() {
            true => format!("{MODULE_LABEL}{model}"),
            false => format!("{MODULE_LABEL}{model}.{path} ({class})"),
        };
        Frame::named(FrameKind::Synthetic, name.into())
    }

    /// Whether it is this layer or one inside it.
    pub fn holds(&self, other: &Self) -> bool {
        let rest = other.path.strip_prefix(&self.path);
        self.model == other.model
            && rest.is_some_and(|rest| {
                self.path.is_empty() || rest.is_empty() || rest.starts_with('.')
            })
    }

    /// Its path with `*` for each number, which repeated blocks share.
    pub fn pattern(&self) -> String {
        let parts = self.path.split('.').map(|part| {
            let stem = part.trim_end_matches(|c: char| c.is_ascii_digit());
            match stem.len() < part.len() && (stem.is_empty() || stem.ends_with('_')) {
                true => format!("{stem}*"),
                false => part.to_owned(),
            }
        });
        Vec::from_iter(parts).join(".")
    }
}

pub fn is_layer(frame: &Frame) -> bool {
    frame.kind != FrameKind::Python && frame.function.starts_with(MODULE_LABEL)
}

/// The layers of a stack, outermost first.
pub fn of_stack<'a>(stack: impl IntoIterator<Item = &'a Frame>) -> Vec<Layer> {
    let mut layers = Vec::<Layer>::new();
    for frame in stack.into_iter().filter(|frame| is_layer(frame)) {
        let name = &frame.function[MODULE_LABEL.len()..];
        let (model, path, class) = if frame.kind == FrameKind::Synthetic {
            let (place, class) = (name
                .strip_suffix(')')
                .and_then(|name| name.rsplit_once(" (")))
            .unwrap_or((name, name.split('#').next().unwrap_or(name)));
            let (model, path) = place.split_once('.').unwrap_or((place, ""));
            (model.to_owned(), path.to_owned(), class)
        } else {
            let class = name.rsplit_once('_').map_or(name, |(class, _)| class);
            match layers.last() {
                None => (name.to_owned(), String::new(), class),
                Some(outer) if outer.path.is_empty() => (outer.model.clone(), name.into(), class),
                Some(outer) => (outer.model.clone(), format!("{}.{name}", outer.path), class),
            }
        };
        let class = class.to_owned();
        layers.push(Layer { model, path, class });
    }
    layers
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(model: &str, path: &str, class: &str) -> Layer {
        let [model, path, class] = [model, path, class].map(String::from);
        Layer { model, path, class }
    }

    #[test]
    fn a_layer_is_read_back_from_its_frame() {
        let layers = [
            layer("Net#2", "", "Net"),
            layer("Net#2", "h.10.a (b)", "MLP"),
        ];
        assert_eq!(of_stack(&layers.each_ref().map(Layer::frame)), layers);
        assert!(layers[0].holds(&layers[1]) && !layers[1].holds(&layers[0]));
        assert!(!layer("Net#2", "h.1", "Block").holds(&layers[1]));
    }

    #[test]
    fn a_traces_layers_are_named_by_their_nesting() {
        let stack = ["Net_0", "Block_3", "Conv2d_12"]
            .map(|name| Frame::named(FrameKind::Native, format!("{MODULE_LABEL}{name}").into()));
        let innermost = of_stack(&stack).pop().unwrap();
        assert_eq!(innermost, layer("Net_0", "Block_3.Conv2d_12", "Conv2d"));
        assert_eq!(innermost.pattern(), "Block_*.Conv2d_*");
        assert_eq!(layer("", "layer1.0.conv2", "").pattern(), "layer1.*.conv2");
    }
}
