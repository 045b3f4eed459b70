// A known call chain through templates, a virtual call, a lambda and an exception handler.
#include <functional>
#include <stdexcept>

#include "work.h"

namespace model {

struct Base {
	virtual void middle() = 0;
};

template <typename T> struct Layer : Base {
	FRAME void inner(double ms) { burn_ms(ms); }

	FRAME void middle() override
	{
		try {
			throw std::runtime_error("handled");
		} catch (const std::exception &) {
			std::function<void()> work = [this] { inner(100); };
			work();
		}
	}
};

FRAME void outer(Base &layer)
{
	for (int i = 0; i < 4; i++)
		layer.middle();
}

}

int main()
{
	model::Layer<int> layer;
	model::outer(layer);
}
